"""More SaaS SDKs, bare APIs, and the code of another ordinary application."""

import asyncio
import importlib
import json
import shutil
import subprocess

import aiohttp
import cloudflare
import contentful
import customerio
import datadog_api_client
import easypost
import gocardless_pro
import httpx
import pagerduty
import requests
import shippo
import smartsheet
import starlette.exceptions
import workos
from datadog_api_client.v1.api.monitors_api import MonitorsApi
from rig import CLOSED, SECRET, TMP, F, T, U, answering, case, own, raising, sdk, url


def direct_debit(status, kind, reason, message):
    error = {"message": message, "type": kind, "code": status, "request_id": "r1"}
    return status, {"error": error | {"errors": [{"reason": reason, "message": message}]}}


sdk(
    "gocardless",
    lambda base, mandate: gocardless_pro.Client(SECRET, base_url=base).mandates.get(mandate),
    [
        (
            U,
            *direct_debit(401, "invalid_api_usage", "access_token_revoked", "Access token revoked"),
        ),
        (F, *direct_debit(422, "invalid_state", "mandate_is_inactive", "The mandate is inactive")),
        (T, *direct_debit(429, "invalid_api_usage", "rate_limit_exceeded", "Rate limit exceeded")),
        (T, *direct_debit(500, "gocardless", "internal_server_error", "Uh-oh!")),
    ],
    mandate="MD0042",
)


def coded(code, message):
    return {"error": {"code": code, "message": message, "errors": []}}


sdk(
    "easypost",
    lambda base, parcel: easypost.EasyPostClient(SECRET, api_base=base).shipment.retrieve(parcel),
    [
        (U, 403, coded("APIKEY.INACTIVE", "This api key is no longer active.")),
        (U, 402, coded("PAYMENT_REQUIRED", "Insufficient funds. Check your billing settings.")),
        (F, 422, coded("ADDRESS.VERIFY.FAILURE", "Unable to verify address.")),
        (T, 422, coded("SHIPMENT.POSTAGE.TIMED_OUT", "The carrier timed out, please try again.")),
    ],
    parcel="shp_71",
)
sdk(
    "shippo",
    lambda base, address: shippo.Shippo(api_key_header=SECRET, server_url=base).addresses.get(
        address
    ),
    [
        (U, 401, {"detail": "Token does not exist"}),
        (F, 400, {"zip": ["This field may not be blank."]}),
        (T, 502, "Bad Gateway"),
    ],
    address="adr_3",
)


def directory(base, user):
    client = workos.WorkOSClient(api_key=SECRET, client_id="c", base_url=base, max_retries=0)
    client.user_management.get_user(user)


sdk(
    "workos",
    directory,
    [
        (U, 401, {"message": "Unauthorized"}),
        (F, 404, {"code": "entity_not_found", "message": "User not found: 'user_5'."}),
        (F, 400, {"code": "password_strength_error", "message": "Password is too weak."}),
    ],
    user="user_5",
)


def broadcast(base, to):
    request = customerio.SendEmailRequest(
        to=to, transactional_message_id="3", identifiers={"id": 1}
    )
    customerio.APIClient(SECRET, url=base, retries=0).send_email(request)


sdk(
    "customerio",
    broadcast,
    [
        (U, 401, {"meta": {"error": "Unauthorized request"}}),
        (F, 400, {"meta": {"error": "to is not a valid address"}}),
        (T, 503, "Service Unavailable"),
    ],
    to="guest@example",
)


def monitor(base, monitor_id):
    settings = datadog_api_client.Configuration(host=base, enable_retry=False)
    settings.api_key.update(apiKeyAuth=SECRET, appKeyAuth=SECRET)
    MonitorsApi(datadog_api_client.ApiClient(settings)).get_monitor(monitor_id)


sdk(
    "datadog",
    monitor,
    [
        (U, 403, {"errors": ["Forbidden"]}),
        (F, 404, {"errors": ["Monitor not found"]}),
        (T, 429, {"errors": ["Too many requests"]}, {"X-RateLimit-Reset": "4"}),
    ],
    monitor_id=7731,
)


def incident(base, incident_id):
    client = pagerduty.RestApiV2Client(SECRET)
    client._url, client.max_network_attempts, client.sleep_timer = base, 0, 0.001
    client.rget(f"/incidents/{incident_id}")


sdk(
    "pagerduty",
    incident,
    [
        (U, 401, ""),
        (U, 402, {"error": {"code": 2014, "message": "Required abilities are unavailable"}}),
        (F, 400, {"error": {"code": 2001, "message": "Invalid Input Provided"}}),
    ],
    incident_id="Q1X9",
)


def edge(code, message):
    return {"success": False, "errors": [{"code": code, "message": message}]}


sdk(
    "cloudflare",
    lambda base, zone: cloudflare.Cloudflare(
        api_token=SECRET, base_url=base, max_retries=0
    ).zones.get(zone_id=zone),
    [
        (U, 400, edge(6003, "Invalid request headers: invalid format for Authorization header")),
        (U, 403, edge(10000, "Authentication error")),
        (F, 400, edge(81057, "Record already exists.")),
        (T, 429, edge(971, "Please wait and consider throttling your request speed")),
    ],
    zone="023e10",
)


def entry(base, entry_id):
    settings = {"https": False, "content_type_cache": False, "max_rate_limit_retries": 0}
    contentful.Client("space", SECRET, api_url=base[7:], **settings).asset(entry_id)


def system(kind, message):
    return {"sys": {"type": "Error", "id": kind}, "message": message}


sdk(
    "contentful",
    entry,
    [
        (U, 401, system("AccessTokenInvalid", "The access token you sent could not be found.")),
        (F, 404, system("NotFound", "The resource could not be found.")),
        (T, 503, system("ServiceUnavailable", "")),
    ],
    entry_id="5KsD",
)


def sheet(base, sheet_id):
    client = smartsheet.Smartsheet(SECRET, api_base=base, max_retry_time=0)
    client.errors_as_exceptions()
    client.Sheets.get_sheet(sheet_id)


sdk(
    "smartsheet",
    sheet,
    [
        (U, 401, {"errorCode": 1002, "message": "Your Access Token is invalid.", "refId": "a"}),
        (F, 404, {"errorCode": 1006, "message": "Not Found", "refId": "a"}),
        (T, 500, {"errorCode": 4001, "message": "Offline for system maintenance.", "refId": "a"}),
    ],
    sheet_id=4583,
)

for label, status, body in [
    (
        U,
        400,
        {"error": {"code": 190, "message": "Error validating access token: Session has expired"}},
    ),
    (U, 403, {"message": "You are not subscribed to this API."}),
    (
        U,
        426,
        {"code": "parameterInvalid", "message": "Your plan only allows requests from localhost."},
    ),
    (U, 500, {"detail": "Storage backend is misconfigured: no bucket name"}),
    (U, 503, {"message": "This account was closed for non-payment"}),
    (
        T,
        400,
        {"code": "concurrent_modification", "message": "Modified concurrently. Please retry."},
    ),
    (T, 403, {"message": "User Rate Limit Exceeded"}),
    (T, 409, {"message": "Deadlock detected while saving"}),
    (T, 521, "Web server is down"),
    (F, 400, {"message": "check_out must be after check_in"}),
    (F, 400, {"message": "The voucher has expired"}),
    (F, 403, {"message": "Guests cannot be moved after check-in"}),
    (F, 409, {"message": "Room is unavailable for these dates"}),
    (F, 422, {"message": "The guest's card was declined by the issuer"}),
    (F, 423, {"message": "The folio is closed for the night audit period"}),
    (F, 500, {"message": "invalid input syntax for type uuid"}),
]:
    base = answering(status, body)

    def book(b=base, **booking):
        httpx.post(
            b, json=booking, headers={"Authorization": f"Bearer {SECRET}"}
        ).raise_for_status()

    case(label, f"{status} {body}"[:90], book, guest="Ingrid Moe", nights=3, token="page-2")

HTTPError = starlette.exceptions.HTTPException
raising(F, own("NotAuthorized", "Only a manager can waive a fee"), booking="B-88")
raising(F, own("Unauthenticated", "The guest has not confirmed their email"), guest=412)
raising(F, own("TooManyRequestsError", "A booking can have 5 special requests"), booking="B-88")
raising(F, own("InvalidCredentialsError", "Wrong door code"), room=14, code="1111")
raising(F, own("CheckoutTimeout", "The cart expired after 15 minutes"), cart="k_2")
raising(F, own("OutOfCredits", "The guest has no spa credits left"), guest=412)
raising(F, own("RoomOffline", "Room 14 is out of service"), room=14)
raising(F, own("OverloadedError", "The shuttle is full"), seats=9)
raising(F, own("SubscriptionExpired", "This guest's membership ended in May"), guest=412)
raising(F, own("BookingError", "The rate plan is not available on weekends"), rate="saver")
raising(F, own("DomainError", "Cannot cancel a finished stay", status_code=409), booking="B-88")
raising(U, own("MissingSettingError", "CHANNEL_MANAGER_URL is not defined"), hotel=2)
raising(U, own("PmsAuthError", "The PMS refused the integration's API key"), hotel=2)
raising(U, own("ProviderError", "SMS provider answered with status 401"), text="Welcome")
raising(U, own("FeatureDisabled", "Payments are not enabled for this deployment"), amount=120)
raising(T, own("PmsUnavailable", "The PMS is not responding"), hotel=2)
raising(T, own("GatewayTimeoutError", "No answer from the payment gateway in 10 s"), amount=120)
raising(T, own("LockBusy", "Could not acquire the inventory lock"), day="2027-03-01")
raising(F, HTTPError(401, "The booking reference and surname do not match"), reference="B-88")
raising(F, HTTPError(402, "A deposit is needed for this rate"), rate="suite")
raising(F, HTTPError(503, "No cleaners are free at that hour"), hour=23)
raising(T, HTTPError(502, "The channel manager's API returned an error"), hotel=2)
raising(U, HTTPError(503, "Email is not configured on this server"), guest=412)
raising(F, ValueError("timeout must not exceed 60"), timeout=90)
raising(F, LookupError("No guest has the key card 5521"), card=5521)
raising(F, Exception("Payment failed: the card has expired"), booking="B-88")
raising(F, RuntimeError("The night audit has already been run"), day="2027-03-01")
raising(U, ValueError("MAPS_API_KEY is not set"), address="Storgata 1")
raising(U, RuntimeError("Stripe is not configured"), amount=120)
raising(T, RuntimeError("Rates API error 429: slow down"), currency="NOK")


async def rewrapped(base, **_):
    try:
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.get(base)
    except aiohttp.ClientError as error:
        raise ValueError(f"rates lookup failed - {error}")  # noqa: B904


def hiding(base, **_):
    try:
        requests.get(base).raise_for_status()
    except requests.RequestException as error:
        raise own("RatesError", "Could not load the rates") from error


def unchecked(base, **_):
    return requests.get(base).json()["rates"]


async def both(*bases):
    calls = (asyncio.to_thread(hiding, base) for base in bases)
    raise ExceptionGroup("rates", await asyncio.gather(*calls, return_exceptions=True))


def render(template):
    subprocess.run(["wkhtmltopdf-missing", template, "out.pdf"], check=True)


case(T, "rewrapped, down", lambda currency: rewrapped(url(CLOSED)), currency="NOK")
case(U, "rewrapped 401", lambda currency: rewrapped(answering(401)), currency="NOK")
case(F, "rewrapped 404", lambda currency: rewrapped(answering(404)), currency="XXX")
case(F, "rewrapped, chosen", lambda feed: rewrapped(feed), feed=url(CLOSED) + "/rates.xml")
case(T, "hidden 503", lambda currency: hiding(answering(503)), currency="NOK")
case(F, "hidden 422", lambda currency: hiding(answering(422)), currency="nok")
case(F, "unchecked", lambda day: unchecked(answering(404, {"error": "no rates"})), day="1800-01-01")
case(U, "one of two", lambda day: both(answering(404), answering(401)), day="2027-03-01")
case(U, "no renderer", render, template="invoice.html")
case(U, "no package", lambda index: importlib.import_module("hotel_charts"), index="occupancy")
case(U, "no secrets", lambda guest: json.loads((TMP / "secrets.json").read_text()), guest=412)
case(F, "no photo", lambda photo: shutil.copy(TMP / photo, TMP / "out"), photo="lobby.jpg")
