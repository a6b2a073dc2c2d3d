"""A sample of what services meet: SaaS SDKs, bare HTTP APIs, databases and application code."""

# ruff: noqa: E501
import asyncio
import csv
import datetime
import decimal
import io
import json
import os
import smtplib
import sqlite3
import subprocess
import urllib.request
import uuid
import zipfile
import zoneinfo

import aiohttp
import anthropic
import asyncpg
import boto3
import botocore.config
import fastapi
import github
import httpx
import jinja2
import jira
import notion_client
import openai
import pandas
import psycopg
import pydantic_settings
import pymongo
import pymysql
import redis
import requests
import rig
import slack_sdk
import sqlalchemy
import stripe
import tenacity
import twilio.rest
from rig import CLOSED, LOCAL, SECRET, SILENT, TMP, WRONG, F, T, U, answering, case, own, raising


def responses(name, call, rows, /, **arguments):
    for label, *response in rows:
        what = f"{name} {response[0]} {response[1]}"[:110]
        case(label, what, lambda r=response, **given: call(answering(*r), **given), **arguments)


def with_httpx(base, **given):
    httpx.post(f"{base}/v1/call", json=given, headers={"X-Key": SECRET}).raise_for_status()


def with_requests(base, **given):
    requests.get(f"{base}/v1/call", params=given, auth=("app", SECRET)).raise_for_status()


def with_urllib(base, **given):
    urllib.request.urlopen(f"{base}/v1/call", json.dumps(given).encode())


async def with_aiohttp(base, **given):
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await session.post(f"{base}/v1/call", json=given)


def with_own_error(base, **given):
    reply = httpx.post(f"{base}/v1/call", json=given)
    raise own("ApiError", f"{reply.status_code}: {reply.text}", status_code=reply.status_code)


def with_runtime_error(base, **given):
    reply = httpx.post(f"{base}/v1/call", json=given)
    raise RuntimeError(f"Request failed with status {reply.status_code}: {reply.text}")


def nested(message, **fields):
    return {"error": {"message": message, **fields}}


def refund(base, charge, amount):
    client = stripe.StripeClient(SECRET, base_addresses={"api": base}, max_network_retries=0)
    client.v1.refunds.create({"charge": charge, "amount": amount})


def post_message(base, channel, text):
    slack_sdk.WebClient(SECRET, base_url=base + "/").chat_postMessage(channel=channel, text=text)


def open_issue(base, repo, title):
    client = github.Github(auth=github.Auth.Token(SECRET), base_url=base, retry=None, lazy=True)
    client.get_repo(repo).create_issue(title)


def send_sms(base, to, body):
    client = twilio.rest.Client("AC1", SECRET)
    client.api.base_url = base
    client.messages.create(to=to, from_="+15005550006", body=body)


def embed(base, text):
    client = openai.OpenAI(api_key=SECRET, base_url=base, max_retries=0)
    client.embeddings.create(model="text-embedding-3-small", input=text)


def summarise(base, text):
    client = anthropic.Anthropic(api_key=SECRET, base_url=base, max_retries=0)
    client.messages.create(model="m", max_tokens=9, messages=[{"role": "user", "content": text}])


def aws(service, base):
    config = botocore.config.Config(retries={"total_max_attempts": 1})
    return boto3.client(service, "eu-west-1", endpoint_url=base, config=config, aws_access_key_id="AKIA1", aws_secret_access_key=SECRET)  # fmt: skip


def s3(code, message):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"


def ses(code, message):
    return f"<ErrorResponse>{s3(code, message)}</ErrorResponse>"


def send_email(base, to, subject):
    message = {"Subject": {"Data": subject}, "Body": {"Text": {"Data": "Hello"}}}
    aws("ses", base).send_email(Source="shop@example.com", Destination={"ToAddresses": [to]}, Message=message)  # fmt: skip


def run_sql(sql, user="shop", password=SECRET, dbname="postgres", setup="select 1"):
    address = {"host": LOCAL, "port": rig.postgres(), "dbname": dbname}
    with psycopg.connect(user=user, password=password, **address) as db:
        db.execute(setup)
        db.execute(sql)


async def fetch(sql, *values, port=None, user="shop"):
    db = await asyncpg.connect(host=LOCAL, port=port or rig.postgres(), user=user, password=SECRET, database="postgres")  # fmt: skip
    try:
        await db.fetch(sql, *values)
    finally:
        await db.close()


def engine(password=SECRET, **options):
    address = f"postgresql+psycopg://shop:{password}@{LOCAL}:{rig.postgres()}/postgres"
    return sqlalchemy.create_engine(address, **options)


def alchemy(sql, password=SECRET, **values):
    with engine(password).begin() as db:
        return db.execute(sqlalchemy.text(sql), values).one()


def pool_is_empty(id):
    small = engine(pool_size=1, max_overflow=0, pool_timeout=0.05)
    with small.connect():
        small.connect()


def row_is_locked(id):
    with engine().begin() as first:
        first.exec_driver_sql("select * from items for update")
        alchemy("select * from items where id = :id for update nowait", id=id)


def mysql(sql, password=SECRET, database="shop", port=None):
    with pymysql.connect(host=LOCAL, port=port or rig.mariadb(), user="shop", password=password, database=database) as db:  # fmt: skip
        db.cursor().execute(sql)


def mongo(port=None):
    return pymongo.MongoClient(LOCAL, port or rig.mongodb(), serverSelectionTimeoutMS=100 if port else 9000).sample.orders  # fmt: skip


def cache(password=SECRET):
    return redis.Redis(LOCAL, rig.redis(), password=password)


def sqlite_is_locked(note):
    first, second = (sqlite3.connect(TMP / "busy.db", timeout=0) for _ in range(2))
    first.execute("begin exclusive")
    second.execute("create table notes (body)")


def mail(to, **replies):
    with smtplib.SMTP(
        LOCAL, rig.dialogue("220 mail", **replies, QUIT="221 Bye", other="250 OK"), "shop"
    ) as server:
        server.sendmail("shop@example.com", [to], "Hello")


class Settings(pydantic_settings.BaseSettings):
    crm_base_url: str
    crm_api_key: str


def wrapped(action, message, chained=True):
    try:
        action()
    except Exception as error:
        if chained:
            raise own("ServiceError", message) from error
        raise own("ServiceError", f"{message}: {error}")  # noqa: B904


def retried(city):
    for attempt in tenacity.Retrying(stop=tenacity.stop_after_attempt(2)):
        with attempt:
            with_httpx(answering(502, "Bad Gateway"), city=city)


async def too_slow(query):
    await asyncio.wait_for(asyncio.sleep(9), 0.01)


async def both(ids):
    async with asyncio.TaskGroup() as group:
        for each in ids:
            group.create_task(with_aiohttp(answering(503, ""), id=each))


def command(*words):
    subprocess.run(words, check=True, capture_output=True, text=True, cwd=TMP)


def refuse(status, detail):
    return fastapi.HTTPException(status, detail)


# fmt: off
responses("stripe", refund, [
    (F, 400, nested("Charge ch_3Nx has already been refunded.", type="invalid_request_error", code="charge_already_refunded")),
    (F, 400, nested("Refund amount ($90.00) is greater than charge amount ($40.00)", type="invalid_request_error", param="amount")),
    (F, 404, nested("No such charge: 'ch_3Nx'", type="invalid_request_error", code="resource_missing")),
    (F, 402, nested("Your card has insufficient funds.", type="card_error", code="card_declined", decline_code="insufficient_funds")),
    (U, 401, nested("Expired API Key provided: sk_live_****41d7", type="invalid_request_error", code="api_key_expired")),
    (U, 403, nested("The provided key 'rk_live_****41d7' does not have the required permissions for this endpoint on account 'acct_1'. Having the 'rak_charge_write' permission would allow this request to continue.", type="invalid_request_error")),
    (U, 400, nested("Your account cannot currently make live charges.", type="invalid_request_error", code="testmode_charges_only")),
    (T, 429, nested("This object cannot be accessed right now because another API request or Stripe process is currently accessing it.", type="invalid_request_error", code="lock_timeout")),
    (T, 500, nested("An unknown error occurred", type="api_error")),
], charge="ch_3Nx", amount=9000)
responses("slack", post_message, [
    *((label, 200, {"ok": False, "error": code}) for label, code in [(F, "is_archived"), (F, "not_in_channel"), (F, "msg_too_long"), (F, "restricted_action_read_only_channel"), (U, "token_revoked"), (U, "account_inactive"), (U, "not_allowed_token_type"), (T, "service_unavailable"), (T, "internal_error")]),
    (T, 429, {"ok": False, "error": "ratelimited"}, {"Retry-After": "30"}),
], channel="#support", text="Ticket 4410 is waiting for a reply")
responses("github", open_issue, [
    (F, 410, {"message": "Issues are disabled for this repo"}),
    (F, 403, {"message": "Repository was archived so is read-only."}),
    (F, 422, {"message": "Validation Failed", "errors": [{"resource": "Issue", "code": "invalid", "field": "title", "message": "title is too long (maximum is 256 characters)"}]}),
    (U, 401, {"message": "Bad credentials"}),
    (U, 403, {"message": "Resource not accessible by personal access token"}),
    (T, 403, {"message": "You have exceeded a secondary rate limit and have been temporarily blocked from content creation. Please retry your request again later."}),
    (T, 502, {"message": "Server Error"}),
], repo="acme/web", title="Login page times out")
responses("twilio", send_sms, [
    (F, 400, {"code": 21610, "message": "Attempt to send to unsubscribed recipient", "status": 400}),
    (F, 400, {"code": 21614, "message": "'To' number +442079460000 is not a valid mobile number", "status": 400}),
    (F, 400, {"code": 21617, "message": "The concatenated message body exceeds the 1600 character limit", "status": 400}),
    (U, 401, {"code": 20003, "message": "authentication failed, account AC1 with status 4 is not active", "status": 401}),
    (U, 400, {"code": 21606, "message": "The From phone number +15005550006 is not a valid, SMS-capable inbound phone number or short code for your account.", "status": 400}),
    (T, 429, {"code": 20429, "message": "Too Many Requests", "status": 429}),
], to="+442079460000", body="Your parcel arrives today")
responses("openai", embed, [
    (F, 400, nested("This model's maximum context length is 8192 tokens, however you requested 10432 tokens. Please reduce your prompt.", type="invalid_request_error", code=None)),
    (U, 429, nested("You exceeded your current quota, please check your plan and billing details.", type="insufficient_quota", code="insufficient_quota")),
    (U, 403, nested("Project `proj_1` does not have access to model `text-embedding-3-small`", type="invalid_request_error", code="model_not_found")),
    (U, 404, nested("The API deployment for this resource does not exist. If you created the deployment within the last 5 minutes, please wait a moment and try again.", code="DeploymentNotFound")),
    (T, 429, nested("Rate limit reached for text-embedding-3-small on tokens per min (TPM): Limit 1000000, Used 999000, Requested 4450. Please try again in 128ms.", type="tokens", code="rate_limit_exceeded")),
    (T, 503, nested("The engine is currently overloaded, please try again later.", type="server_error")),
], text="Returns policy for damaged goods")
responses("anthropic", summarise, [
    (F, 400, nested("prompt is too long: 214003 tokens > 200000 maximum", type="invalid_request_error")),
    (U, 400, nested("You have reached your specified API usage limits. You will regain access on 2027-01-01 at 00:00 UTC.", type="invalid_request_error")),
    (U, 400, nested("This organization has been disabled.", type="invalid_request_error")),
    (T, 529, nested("Overloaded", type="overloaded_error")),
], text="Minutes of the board meeting")
responses("s3", lambda base, key: aws("s3", base).get_object(Bucket="shop-invoices", Key=key), [
    (F, 404, s3("NoSuchKey", "The specified key does not exist.")),
    (F, 403, s3("InvalidObjectState", "The operation is not valid for the object's storage class")),
    (U, 404, s3("NoSuchBucket", "The specified bucket does not exist")),
    (U, 400, s3("ExpiredToken", "The provided token has expired.")),
    (U, 403, s3("SignatureDoesNotMatch", "The request signature we calculated does not match the signature you provided. Check your key and signing method.")),
    (T, 503, s3("SlowDown", "Please reduce your request rate.")),
], key="2026/inv-0042.pdf")
responses("ses", send_email, [
    (F, 400, ses("InvalidParameterValue", "Domain contains illegal character")),
    (U, 400, ses("AccountSendingPausedException", "Sending paused for this account.")),
    (U, 403, ses("AccessDenied", "User `arn:aws:iam::1:user/app' is not authorized to perform `ses:SendEmail' on resource `arn:aws:ses:eu-west-1:1:identity/example.com'")),
    (T, 400, ses("Throttling", "Maximum sending rate exceeded.")),
], to="kim@example.org", subject="Your receipt")
responses("jira", lambda base, jql: jira.JIRA(base, token_auth=SECRET, get_server_info=False, max_retries=0).search_issues(jql), [
    (F, 400, {"errorMessages": ["Field 'sprint_name' does not exist or you do not have permission to view it."]}),
    (U, 401, "Client must be authenticated to access this resource."),
    (U, 410, {"errorMessages": ["The requested API has been removed. Please migrate to the /rest/api/3/search/jql API."]}),
    (T, 504, "<html><title>504 Gateway Time-out</title></html>"),
], jql="sprint_name = 'S12' AND status = Blocked")
responses("notion", lambda base, page, title: notion_client.Client(auth=SECRET, base_url=base).pages.update(page, properties={"title": title}), [
    (F, 404, {"object": "error", "code": "object_not_found", "message": "Could not find page with ID: 59833787. Make sure the relevant pages and databases are shared with your integration."}),
    (F, 400, {"object": "error", "code": "validation_error", "message": "Can't edit block that is archived. You must unarchive the block before editing."}),
    (T, 409, {"object": "error", "code": "conflict_error", "message": "Conflict occurred while saving. Please try again."}),
    (U, 403, {"object": "error", "code": "restricted_resource", "message": "Insufficient permissions for this endpoint."}),
], page="59833787", title="Q3 plan")

responses("shopify", with_httpx, [
    (F, 422, {"errors": {"base": ["Cannot cancel a paid and fulfilled order"]}}),
    (F, 404, {"errors": "Not Found"}),
    (U, 402, {"errors": "Unavailable Shop"}),
    (U, 403, {"errors": "[API] This action requires merchant approval for write_orders scope."}),
    (T, 429, {"errors": "Exceeded 2 calls per second for api client. Reduce request rates to resume uninterrupted service."}),
], order_id=450789469, reason="customer")
responses("zendesk", with_requests, [
    (F, 422, {"error": "RecordInvalid", "description": "Record validation errors", "details": {"status": [{"description": "Status: closed prevents ticket update"}]}}),
    (F, 404, {"error": "RecordNotFound", "description": "Not found"}),
    (U, 401, {"error": "Couldn't authenticate you"}),
    (T, 409, {"error": "DatabaseConflict", "description": "A database conflict occurred. Please retry the request."}),
], ticket_id=35436, status="open")
responses("graph", with_httpx, [
    (F, 404, nested("The specified object was not found in the store.", code="ErrorItemNotFound")),
    (F, 400, nested("Invalid filter clause: Syntax error at position 14.", code="BadRequest")),
    (U, 401, nested("Lifetime validation failed, the token is expired.", code="InvalidAuthenticationToken")),
    (U, 403, nested("Insufficient privileges to complete the operation.", code="Authorization_RequestDenied")),
    (U, 400, nested("Tenant does not have a SPO license.", code="BadRequest")),
    (T, 423, nested("The resource you are attempting to access is locked", code="resourceLocked")),
], item_id="01BYE5RZ", filter="name eq report")
responses("google calendar", with_httpx, [
    (F, 400, nested("The specified time range is empty.", code=400, errors=[{"reason": "timeRangeEmpty"}])),
    (F, 403, nested("Shared properties can only be changed by the organizer of the event.", code=403, errors=[{"reason": "forbiddenForNonOrganizer"}])),
    (F, 410, nested("Sync token is no longer valid, a full sync is required.", code=410, errors=[{"reason": "fullSyncRequired"}])),
    (U, 403, nested("Google Calendar API has not been used in project 1234 before or it is disabled. Enable it, then retry.", code=403, status="PERMISSION_DENIED", errors=[{"reason": "accessNotConfigured"}])),
    (U, 400, {"error": "invalid_grant", "error_description": "Token has been expired or revoked."}),
    (T, 403, nested("Rate Limit Exceeded", code=403, errors=[{"reason": "rateLimitExceeded"}])),
], calendar="primary", start="2026-03-02T10:00", sync_token="CPDAlvWDx70C")
responses("weatherapi", with_requests, [
    (F, 400, nested("No matching location found.", code=1006)),
    (U, 403, nested("API key has exceeded calls per month quota.", code=2007)),
    (T, 400, nested("Internal application error.", code=9999)),
], q="Springfeld", days=3)
responses("newsapi", with_requests, [
    (F, 426, {"status": "error", "code": "parameterInvalid", "message": "You are trying to request results too far in the past. Your plan permits you to request articles as far back as 2026-11-24, but you have requested 2020-01-01. You may need to upgrade to a paid plan."}),
    (U, 401, {"status": "error", "code": "apiKeyInvalid", "message": "Your API key is invalid or incorrect."}),
], q="solar tariffs", since="2020-01-01")
responses("serpapi", with_requests, [
    (F, 400, {"error": "Unsupported `Atlantis` location - location parameter."}),
    (U, 429, {"error": "Your account has run out of searches."}),
], q="dentists", location="Atlantis")
responses("paypal", with_own_error, [
    (F, 422, {"name": "UNPROCESSABLE_ENTITY", "details": [{"issue": "INSTRUMENT_DECLINED", "description": "The instrument presented was either declined by the processor or bank, or it can't be used for this payment."}]}),
    (F, 422, {"name": "UNPROCESSABLE_ENTITY", "details": [{"issue": "AUTHORIZATION_EXPIRED", "description": "An expired authorization cannot be captured."}]}),
    (U, 401, {"error": "invalid_client", "error_description": "Client Authentication failed"}),
    (T, 500, {"name": "INTERNAL_SERVER_ERROR", "message": "An internal server error occurred."}),
], authorization_id="0VF52814937998046")
responses("quickbooks", with_httpx, [
    (F, 400, {"Fault": {"Error": [{"Message": "Duplicate Name Exists Error", "Detail": "The name supplied already exists.", "code": "6240"}], "type": "ValidationFault"}}),
    (U, 400, {"Fault": {"Error": [{"Message": "Invalid Company Status", "Detail": "Subscription period has ended or canceled or there was a billing problem", "code": "6190"}], "type": "ValidationFault"}}),
], name="Birch Cafe")
responses("zoom", with_runtime_error, [
    (F, 404, {"code": 1001, "message": "User does not exist: kim@example.org."}),
    (F, 400, {"code": 3000, "message": "Cannot update a meeting that is in progress."}),
    (U, 400, {"code": 4711, "message": "Invalid access token, does not contain scopes:[meeting:write]."}),
    (T, 429, {"code": 429, "message": "You have reached the maximum per-second rate limit for this API. Try again later."}),
], host="kim@example.org", topic="Kick-off")
responses("mailgun", with_requests, [
    (F, 400, {"message": "to parameter is not a valid address. please check documentation"}),
    (U, 401, "Forbidden"),
    (U, 403, {"message": "Domain mg.example.com is not allowed to send: The domain is unverified and requires DNS configuration."}),
], to="kim at example", subject="Welcome")
responses("square", with_own_error, [
    (F, 400, {"errors": [{"category": "PAYMENT_METHOD_ERROR", "code": "CARD_EXPIRED", "detail": "Authorization error: 'CARD_EXPIRED'"}]}),
    (U, 403, {"errors": [{"category": "AUTHENTICATION_ERROR", "code": "INSUFFICIENT_SCOPES", "detail": "The merchant has not given your application sufficient permissions to do that."}]}),
], card_id="ccof:uIbfJXhXETSP", amount=1500)
responses("internal, httpx", with_httpx, [
    (F, 422, {"detail": [{"type": "greater_than", "loc": ["body", "quantity"], "msg": "Input should be greater than 0"}]}),
    (F, 409, {"detail": "Order 8812 has already shipped"}),
    (F, 403, {"detail": "Order 8812 belongs to another customer"}),
    (F, 400, {"detail": "SKU TEA-01 is currently unavailable in this region"}),
    (T, 503, "upstream connect error or disconnect/reset before headers. reset reason: connection failure"),
    (T, 500, "Internal Server Error"),
    (T, 409, {"detail": "Another update to this order is in progress, retry shortly"}),
    (U, 500, {"detail": "Payment provider credentials are missing"}),
    (U, 403, {"message": "Missing Authentication Token"}),
], order_id=8812, sku="TEA-01", quantity=0)
responses("internal, aiohttp", with_aiohttp, [(F, 404, ""), (F, 400, ""), (U, 401, ""), (T, 429, ""), (T, 502, "")], customer_id="c_77")
responses("internal, urllib", with_urllib, [(F, 404, {"detail": "Not found."}), (U, 401, {"detail": "Invalid token."}), (T, 503, "")], isbn="9780141036144")
case(T, "backend refuses", lambda city: with_httpx(rig.url(CLOSED), city=city), city="Porto")
case(T, "backend resets", lambda city: with_requests(rig.url(rig.RESET), city=city), city="Porto")
case(T, "backend is silent", lambda q: httpx.get(rig.url(SILENT), params={"q": q}, timeout=0.05), q="red shoes")
case(T, "webhook is down", lambda text: with_aiohttp(rig.url(CLOSED), text=text), text="See https://example.com/report")
case(U, "base URL is empty", lambda id: httpx.get(f"/customers/{id}"), id=7)
case(U, "base URL is None", lambda id: requests.get(f"{os.getenv('CRM_URL')}/customers/{id}"), id=7)
case(U, "backend certificate", lambda id: requests.get(rig.url(rig.UNTRUSTED, "https")), id=7)
case(F, "page refuses robots", lambda url: httpx.get(url).raise_for_status(), url=answering(403, "<title>Just a moment...</title>"))
case(F, "page needs a login", lambda url: requests.get(url).raise_for_status(), url=answering(401, "Login required"))
case(F, "page host is unknown", lambda url: httpx.get(url), url=f"http://{rig.NOWHERE}/pricing")
case(F, "page has no scheme", lambda url: requests.get(url), url="example.com/pricing")

case(F, "pg column", run_sql, sql="select price from items")
case(F, "pg grouping", run_sql, sql="select name, count(*) from items")
case(F, "pg read-only role", lambda sql: run_sql(sql, setup="set transaction read only"), sql="delete from items")
case(F, "pg table is closed to the role", lambda sql: run_sql(sql, user="guest"), sql="select * from pg_authid")
case(F, "pg duplicate", lambda id, name: alchemy("insert into items values (:id, :name)", id=id, name=name), id=1, name="lamp")
case(F, "pg no row", lambda id: alchemy("select * from items where id = :id", id=id), id=404)
case(F, "pg bad number", lambda id: fetch("select * from items where id = $1", id), id="first")
case(F, "pg null", lambda id, name: fetch("insert into items values ($1, $2)", id, name), id=9, name=None)
case(U, "pg password", lambda id: alchemy("select 1", WRONG), id=1)
case(U, "pg database", lambda id: run_sql("select 1", dbname="shop_prod"), id=1)
case(U, "pg migration not run", lambda id: alchemy("select archived_at from items where id = :id", id=id), id=1)
case(U, "pg grant", lambda id: fetch("select * from items where id = $1", id, user="guest"), id=1)
case(T, "pg down", lambda id: fetch("select 1", port=CLOSED), id=1)
case(T, "pg crowded", lambda id: fetch("select 1", user="crowded"), id=1)
case(T, "pg restarted", lambda id: alchemy("select pg_terminate_backend(pg_backend_pid())"), id=1)
case(T, "pg pool", pool_is_empty, id=1)
case(T, "pg lock", row_is_locked, id=1)
case(F, "mysql syntax", mysql, sql="select top 5 * from items")
case(F, "mysql table", mysql, sql="select * from item")
case(U, "mysql password", lambda sql: mysql(sql, WRONG), sql="select * from items")
case(T, "mysql down", lambda sql: mysql(sql, port=CLOSED), sql="select * from items")
case(F, "mongo operator", lambda filter: mongo().find_one(filter), filter={"total": {"$between": [1, 5]}})
case(F, "mongo duplicate", lambda id: mongo().insert_many([{"_id": id}, {"_id": id}]), id="o-1")
case(T, "mongo down", lambda id: mongo(CLOSED).find_one({"_id": id}), id="o-1")
case(F, "redis type", lambda key: (cache().set(key, "a"), cache().lrange(key, 0, 9)), key="cart:7")
case(U, "redis password", lambda key: cache(None).get(key), key="cart:7")
case(F, "sqlite function", lambda sql: sqlite3.connect(":memory:").execute(sql), sql="select now()")
case(U, "sqlite file", lambda note: sqlite3.connect(TMP / "data" / "app.db"), note="Call Kim")
case(U, "sqlite schema", lambda note: sqlite3.connect(":memory:").execute("insert into notes values (?)", [note]), note="Call Kim")
case(T, "sqlite busy", sqlite_is_locked, note="Call Kim")
case(F, "smtp mailbox", lambda to: mail(to, RCPT="550 5.1.1 The email account that you tried to reach does not exist"), to="kmi@example.org")
case(U, "smtp login", lambda to: mail(to, MAIL="530 5.7.0 Authentication Required"), to="kim@example.org")
case(T, "smtp later", lambda to: mail(to, MAIL="451 4.3.0 Temporary system problem"), to="kim@example.org")

case(F, "date", lambda day: datetime.datetime.strptime(day, "%Y-%m-%d"), day="next Friday")
case(F, "zone", lambda zone: zoneinfo.ZoneInfo(zone), zone="Europe/Munich")
case(F, "uuid", lambda id: uuid.UUID(id), id="order-12")
case(F, "decimal", lambda amount: decimal.Decimal(amount), amount="$12.50")
case(F, "currency", lambda currency: {"EUR": 1.0}[currency], currency="BTC")
case(F, "page", lambda page: [["a"]][page], page=4)
case(F, "average", lambda values: sum(values) / len(values), values=[])
case(F, "file", lambda name: (TMP / name).read_text(), name="reports/q3.txt")
case(F, "column", lambda column: pandas.DataFrame({"total": [1]})[column], column="REVENUE")
case(F, "archive", lambda data: zipfile.ZipFile(io.BytesIO(data.encode())), data="hello")
case(F, "csv", lambda row: csv.DictWriter(io.StringIO(), ["name"]).writerow(row), row={"api_key": "x"})
case(F, "script", lambda code: command("sh", "-c", code), code="echo 'connection refused' >&2; exit 1")
case(U, "variable", lambda to: os.environ["SENDGRID_API_KEY"], to="kim@example.org")
case(U, "settings", lambda email: Settings(), email="kim@example.org")
case(U, "package", lambda path: __import__("pytesseract"), path="scan.png")
case(U, "program", lambda path: command("wkhtmltopdf", path, "out.pdf"), path="invoice.html")
case(U, "key file", lambda sheet: open("/etc/shop/service-account.json"), sheet="Budget")  # noqa: SIM115
case(U, "template", lambda name: jinja2.Environment(loader=jinja2.FileSystemLoader(TMP)).get_template("welcome.html"), name="Kim")
case(U, "client has no key", lambda text: openai.OpenAI(), text="Hello")
case(U, "disk", lambda text: os.write(os.open("/dev/full", os.O_WRONLY), text.encode()), text="Hello")
case(T, "deadline", too_slow, query="open invoices")
case(T, "retries used up", retried, city="Porto")
case(T, "task group", both, ids=[1, 2])
case(T, "wrapped outage", lambda sku: wrapped(lambda: with_httpx(rig.url(CLOSED)), "Could not load stock"), sku="TEA-01")
case(U, "quoted 401", lambda sku: wrapped(lambda: with_requests(answering(401, "")), "Stock lookup failed", False), sku="TEA-01")
case(F, "wrapped 404", lambda sku: wrapped(lambda: with_httpx(answering(404, "")), "Could not load stock"), sku="TEA-99")
raising(F, own("InsufficientFunds", "Balance 12.00 is below the requested 80.00"), account="acc_1", amount=80)
raising(F, own("SlotUnavailable", "That time is no longer available, please try another slot"), start="2026-03-02T10:00")
raising(F, own("PermissionDenied", "Only managers can approve expenses above 500"), expense_id=31)
raising(F, own("TokenExpired", "This password reset link has expired"), token="a81f0c")
raising(F, own("QuotaExceeded", "Employee has only 2 vacation days left"), employee="e_9", days=5)
raising(F, own("AccountSuspended", "Customer account is suspended"), customer_id=5512)
raising(F, own("InvalidTransition", "Cannot move ticket from closed to pending"), ticket=7, status="pending")
raising(F, own("SubscriptionError", "Customer has no active subscription"), email="kim@example.org")
raising(F, own("CreditLimitExceeded", "Order total exceeds the customer's credit limit"), customer="c_7", total=9400)
raising(F, own("OutOfStock", "Item is temporarily out of stock"), sku="TEA-01")
raising(F, PermissionError("Path is outside the workspace"), path="../secrets.txt")
raising(F, ValueError("Invalid verification code"), code="113355")
raising(F, ValueError("timeout must be between 1 and 60 seconds"), timeout=600)
raising(F, NotImplementedError("Export to xlsx is not supported"), format="xlsx")
raising(F, refuse(404, "Invoice not found"), invoice_id=19)
raising(F, refuse(403, "Not enough permissions"), item_id=19)
raising(F, refuse(400, "Email already registered"), email="kim@example.org")
raising(U, refuse(500, "Stripe is not configured"), plan="pro")
raising(U, own("ConfigurationError", "No SMTP host has been set for this environment"), to="kim@example.org")
raising(U, own("IntegrationNotConnected", "Google Calendar is not connected. Ask an admin to connect it in Settings."), day="2026-03-02")
raising(U, ValueError("Please set the TAVILY_API_KEY environment variable"), query="tide tables")
raising(U, RuntimeError("Database pool is not initialized. Call init_db() first."), id=3)
raising(U, own("LicenseError", "The OCR licence expired on 2026-11-30"), path="scan.png")
raising(T, refuse(503, "Search index is rebuilding, try again in a minute"), query="lamps")
raising(T, own("UpstreamUnavailable", "Inventory service did not respond"), sku="TEA-01")
raising(T, own("RateLimited", "Too many requests, retry in 20 seconds", retry_after=20), query="lamps")
raising(T, own("CircuitOpenError", "Circuit 'pricing' is open after 5 failures"), sku="TEA-01")
raising(T, own("LockNotAcquired", "Could not acquire lock for invoice 19"), invoice_id=19)
# fmt: on
