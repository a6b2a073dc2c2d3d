"""SaaS SDKs that no earlier batch has, database sessions, and ordinary application code."""

import asyncio
import os
import sqlite3
from datetime import date

import asana
import asyncpg
import deepl
import discord
import googlemaps
import httpx
import hubspot.crm.contacts as hubspot
import mailchimp_marketing
import mollie.api.client
import plaid
import postmarker.core
import psycopg
import pydantic_settings
import razorpay
import redminelib
import requests
import resend
import rig
import simple_salesforce
import sqlalchemy
import sqlalchemy.orm
import tavily
import werkzeug.exceptions
from fastapi import HTTPException
from plaid.api.plaid_api import PlaidApi
from plaid.model.accounts_get_request import AccountsGetRequest
from rig import CLOSED, LOCAL, SECRET, SILENT, TMP, F, T, U, answering, case, own, raising, sdk, url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine


def salesforce(base, name):
    client = simple_salesforce.Salesforce(instance=LOCAL, session_id=SECRET)
    client.base_url = base + "/"
    client.restful("sobjects/Account", method="POST", json={"Name": name})


def force(code, message):
    return [{"errorCode": code, "message": message}]


sdk(
    "salesforce",
    salesforce,
    [
        (U, 401, force("INVALID_SESSION_ID", "Session expired or invalid")),
        (
            U,
            403,
            force("API_DISABLED_FOR_ORG", "The REST API is not enabled for this Organization."),
        ),
        (F, 400, force("REQUIRED_FIELD_MISSING", "Required fields are missing: [Industry]")),
        (F, 400, force("ENTITY_IS_LOCKED", "This record is locked by an approval process.")),
        (T, 503, force("SERVER_UNAVAILABLE", "Server temporarily unavailable")),
    ],
    name="Fjord Tools",
)


def contact(base, contact_id):
    settings = hubspot.Configuration(host=base)
    settings.access_token, settings.retries = SECRET, 0
    hubspot.BasicApi(hubspot.ApiClient(settings)).get_by_id(contact_id)


def hub(category, message):
    return {"status": "error", "category": category, "message": message}


sdk(
    "hubspot",
    contact,
    [
        (U, 401, hub("EXPIRED_AUTHENTICATION", "The OAuth token used to make this call expired.")),
        (U, 403, hub("MISSING_SCOPES", "This app hasn't been granted all required scopes.")),
        (T, 429, hub("RATE_LIMITS", "You have reached your ten_secondly_rolling limit.")),
        (F, 409, hub("CONFLICT", "Contact already exists. Existing ID: 551")),
        (T, 477, hub("MIGRATION", "Migration in progress"), {"Retry-After": "30"}),
    ],
    contact_id="8841",
)


def task(base, task_id):
    settings = asana.Configuration()
    settings.host, settings.access_token, settings.retry_strategy = base, SECRET, 0
    asana.TasksApi(asana.ApiClient(settings)).get_task(task_id, {})


def errors(message):
    return {"errors": [{"message": message}]}


sdk(
    "asana",
    task,
    [
        (U, 402, errors("Custom fields are not available for free users or guests.")),
        (F, 403, errors("You do not have access to this task.")),
        (T, 500, errors("Server Error")),
    ],
    task_id="120033",
)


def accounts(base, customer):
    settings = plaid.Configuration(host=base, api_key={"clientId": "a", "secret": SECRET})
    PlaidApi(plaid.ApiClient(settings)).accounts_get(AccountsGetRequest(access_token="stored"))


def bank(kind, code, message):
    return {"error_type": kind, "error_code": code, "error_message": message}


sdk(
    "plaid",
    accounts,
    [
        (U, 400, bank("INVALID_INPUT", "INVALID_API_KEYS", "invalid client_id or secret provided")),
        (
            T,
            400,
            bank("INSTITUTION_ERROR", "INSTITUTION_DOWN", "this institution is not responding"),
        ),
        (
            T,
            400,
            bank("ITEM_ERROR", "PRODUCT_NOT_READY", "not yet ready, try the request again later"),
        ),
        (F, 400, bank("ITEM_ERROR", "NO_ACCOUNTS", "no valid accounts were found for this item")),
    ],
    customer="c_204",
)


def subscribe(base, email):
    client = mailchimp_marketing.Client({"api_key": SECRET, "server": "us1"})
    client.api_client.host = base
    client.lists.add_list_member("news", {"email_address": email})


sdk(
    "mailchimp",
    subscribe,
    [
        (U, 403, {"title": "User Disabled", "detail": "This account has been deactivated."}),
        (F, 400, {"title": "Invalid Resource", "detail": "This address looks fake or invalid."}),
        (T, 429, {"title": "Too Many Requests", "detail": "Over 10 simultaneous connections."}),
    ],
    email="reader@example.com",
)


def geocode(base, address):
    client = googlemaps.Client("AIza" + SECRET, base_url=base, retry_over_query_limit=False)
    client.geocode(address)


def maps(status, message):
    return {"status": status, "error_message": message}


sdk(
    "googlemaps",
    geocode,
    [
        (U, 200, maps("REQUEST_DENIED", "This API project is not authorized to use this API.")),
        (F, 200, maps("INVALID_REQUEST", "Invalid request. Missing the 'address' parameter.")),
        (T, 200, maps("OVER_QUERY_LIMIT", "You have exceeded your rate-limit for this API.")),
    ],
    address="1 Harbour Road, Bergen",
)


def translate(base, text, language):
    deepl.http_client.max_network_retries = 0
    deepl.Translator(SECRET, server_url=base).translate_text(text, target_lang=language)


sdk(
    "deepl",
    translate,
    [
        (U, 403, {"message": "Forbidden"}),
        (U, 456, {"message": "Quota exceeded"}),
        (F, 400, {"message": "Value for 'target_lang' not supported."}),
    ],
    text="Good morning",
    language="XX",
)
sdk(
    "tavily",
    lambda base, query: tavily.TavilyClient(SECRET, api_base_url=base).search(query),
    [
        (U, 401, {"detail": {"error": "Unauthorized: missing or invalid API key."}}),
        (U, 432, {"detail": {"error": "This request exceeds your plan's set usage limit."}}),
        (T, 429, {"detail": {"error": "Your request has been blocked due to excessive requests."}}),
        (F, 400, {"detail": {"error": "Query is too long. Max query length is 400 characters."}}),
    ],
    query="ferry times",
)


def mail(base, to):
    resend.api_key, resend.api_url = SECRET, base
    resend.Emails.send({"from": "shop@example.com", "to": to, "subject": "Hi", "text": "Hi"})


def named(status, name, message):
    return status, {"statusCode": status, "name": name, "message": message}


sdk(
    "resend",
    mail,
    [
        (U, *named(403, "validation_error", "The shop.test domain is not verified.")),
        (U, *named(429, "monthly_quota_exceeded", "You have reached your monthly email quota.")),
        (F, *named(422, "validation_error", "Invalid `to` field.")),
    ],
    to="reader@example",
)


def postmark(base, to):
    client = postmarker.core.PostmarkClient(SECRET, root_api_url=base)
    client.emails.send(From="shop@example.com", To=to, TextBody="Hi")


sdk(
    "postmark",
    postmark,
    [
        (U, 401, {"ErrorCode": 10, "Message": "Request does not contain a valid Server token."}),
        (F, 422, {"ErrorCode": 406, "Message": "The recipient has been marked as inactive."}),
    ],
    to="reader@example.com",
)
sdk(
    "razorpay",
    lambda base, amount: razorpay.Client(auth=("a", SECRET), base_url=base).order.create(
        {"amount": amount}
    ),
    [
        (U, 401, {"error": {"code": "BAD_REQUEST_ERROR", "description": "Authentication failed"}}),
        (F, 400, {"error": {"code": "BAD_REQUEST_ERROR", "description": "Amount is below 1.00"}}),
        (T, 500, {"error": {"code": "SERVER_ERROR", "description": "The server had an error."}}),
    ],
    amount=40,
)


def payment(base, payment_id):
    client = mollie.api.client.Client(base, retry=0)
    client.set_api_key("test_" + SECRET)
    client.payments.get(payment_id)


sdk(
    "mollie",
    payment,
    [
        (
            U,
            401,
            {"status": 401, "title": "Unauthorized Request", "detail": "Failed to authenticate"},
        ),
        (
            F,
            404,
            {"status": 404, "title": "Not Found", "detail": "No payment exists with token tr_9."},
        ),
    ],
    payment_id="tr_9",
)
sdk(
    "redmine",
    lambda base, issue: redminelib.Redmine(base, key=SECRET).issue.get(issue),
    [(U, 401, ""), (F, 404, ""), (F, 403, ""), (T, 500, "")],
    issue=310,
)


async def say(base, channel):
    discord.http.Route.BASE = base
    client = discord.http.HTTPClient(asyncio.get_running_loop())
    try:
        await client.static_login(SECRET)
    finally:
        await client.close()


sdk(
    "discord",
    say,
    [
        (U, 401, {"code": 0, "message": "401: Unauthorized"}),
        (F, 403, {"code": 50007, "message": "Cannot send messages to this user"}),
        (F, 404, {"code": 10003, "message": "Unknown Channel"}),
    ],
    channel=9120,
)


raising(F, own("AuthorizationError", "Nurses may not sign prescriptions"), prescription=55)
raising(F, own("AuthenticationError", "The date of birth does not match"), born="1990-02-01")
raising(F, own("QuotaExceededError", "A patient may hold at most 3 bookings"), patient="p_18")
raising(F, own("SlotUnavailable", "That time is no longer available"), at="2027-01-04T09:00")
raising(F, own("ServiceUnavailableError", "Physiotherapy is not offered here"), kind="physio")
raising(F, own("ReservationTimeout", "The hold on this slot has lapsed"), hold="h_77")
raising(F, own("TokenExpiredError", "This link has expired"), link_id="k3j2h4")
raising(F, own("PaymentRequired", "The invoice must be paid before it is closed"), invoice=19)
raising(F, own("AccountLocked", "The patient's account is suspended"), patient="p_18")
raising(F, own("ConnectionNotFound", "No train connection after 23:00"), to="Voss")
raising(F, own("ApiError", "Only the owner can delete a list", status_code=403), list_id=4)
raising(F, own("AppError", "Sign in as a doctor to see this", status_code=401), record=61)
raising(F, own("InsufficientFunds", "Balance 20.00 is below 45.00", base=ValueError), amount=45)
raising(U, own("ConfigurationError", "LAB_API_URL must be set"), test="ferritin")
raising(U, own("IntegrationNotConnected", "Connect a calendar in the settings first"), day="Monday")
raising(U, own("LicenseExpired", "The imaging licence expired on 1 December"), scan=12)
raising(U, own("LabError", "The lab rejected our credentials"), test="ferritin")
raising(T, own("LabUnavailable", "The lab system is down, try again in a few minutes"), test="iron")
raising(T, own("UpstreamError", "Pharmacy API returned 502"), drug="ibuprofen")
raising(T, own("RateLimited", "Slow down", retry_after=2), drug="ibuprofen")
raising(F, HTTPException(401, "Incorrect PIN"), card="4410", pin="0000")
raising(F, HTTPException(403, "Not enough permissions"), record=61)
raising(F, HTTPException(429, "This patient was already sent 3 reminders today"), patient="p_18")
raising(F, HTTPException(500, "Could not render a report for an empty period"), month="2031-01")
raising(T, HTTPException(503, "Database is restarting"), patient="p_18")
raising(U, HTTPException(500, "SMS gateway credentials are missing"), to="+4700000000")
raising(F, werkzeug.exceptions.Unauthorized("You cannot view another clinic"), clinic="east")
raising(F, werkzeug.exceptions.Locked("The chart is signed and cannot be changed"), chart=8)
raising(F, RuntimeError("Room 503 is being cleaned"), floor=5)
raising(F, PermissionError("Only an admin may export"), what="patients")
raising(U, RuntimeError("Set TWILIO_AUTH_TOKEN before sending messages"), text="See you at 9")
raising(U, OSError("pdftotext was not found on PATH"), document=14)


class Settings(pydantic_settings.BaseSettings):
    lab_key: str


def quoting(base, **_):
    try:
        httpx.get(base, timeout=0.2).raise_for_status()
    except httpx.HTTPError as error:
        raise RuntimeError(f"Could not get the result: {error}")  # noqa: B904


def checking(base, **_):
    response = requests.get(base)
    raise Exception(f"Lab request failed ({response.status_code}): {response.text}")


def falling_back(day):
    try:
        requests.get(url(CLOSED))
    except requests.ConnectionError:
        date.fromisoformat(day)


case(U, "settings", lambda test: Settings(), test="iron")
case(U, "variable", lambda table, token: os.environ["LAB_KEY"], table="results", token="page-3")
case(T, "quoted timeout", lambda test: quoting(url(SILENT)), test="iron")
case(U, "quoted 401", lambda test, token: quoting(answering(401)), test="iron", token="page-3")
case(F, "quoted, chosen", lambda link: quoting(link), link=answering(503))
case(T, "checked 504", lambda test: checking(answering(504, "upstream timed out")), test="iron")
case(U, "checked 401", lambda test: checking(answering(401, "who are you?")), test="iron")
case(F, "checked 400", lambda test: checking(answering(400, "no such test")), test="irn")
case(F, "fallback", falling_back, day="tomorrow")

WHERE = f"shop:{SECRET}@{LOCAL}:{rig.postgres()}/postgres"
DUPLICATE = "insert into items values (1, 'desk')"


def aborted(item):
    with psycopg.connect(f"postgresql://{WHERE}") as db:
        try:
            db.execute(DUPLICATE)
        except psycopg.IntegrityError:
            db.execute("select 1")


async def shared_connection(item):
    db = await asyncpg.connect(f"postgresql://{WHERE}")
    try:
        await asyncio.gather(db.fetch("select pg_sleep(0.1)"), db.fetch("select 1"))
    finally:
        db.terminate()


async def shared_session(item):
    session = AsyncSession(create_async_engine(f"postgresql+asyncpg://{WHERE}"))
    await asyncio.gather(*(session.execute(sqlalchemy.text("select 1")) for _ in range(2)))


def django_atomic(item):
    import django.conf
    import django.db.transaction

    if not django.conf.settings.configured:
        engine = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        django.conf.settings.configure(DATABASES={"default": engine})
    with django.db.transaction.atomic():
        django.db.transaction.set_rollback(True)
        django.db.connection.cursor().execute("select 1")


def closed_database(item):
    db = sqlite3.connect(TMP / "clinic.db")
    db.close()
    db.execute("select 1")


def orm(run):
    return lambda item: run(sqlalchemy.orm.Session(sqlalchemy.create_engine("sqlite://")))


case(U, "psycopg aborted", aborted, item=1)
case(U, "asyncpg shared", shared_connection, item=1)
case(U, "sqlalchemy shared", shared_session, item=1)
case(U, "django atomic", django_atomic, item=1)
case(U, "sqlite closed", closed_database, item=1)
case(F, "no row", orm(lambda s: s.execute(sqlalchemy.text("select 1 where 0")).one()), item=1)
