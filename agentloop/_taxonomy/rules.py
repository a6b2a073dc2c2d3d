"""The rows that recognise a cause, in the order tried: exact codes first, loose names last."""

from collections.abc import Mapping
from typing import NamedTuple

from agentloop._taxonomy import causes, libraries, phrases
from agentloop._taxonomy.arguments import Choice
from agentloop._taxonomy.causes import HOST, NAME, PATH, PROGRAM, QUERY, Cause


class Rule(NamedTuple):
    """One row. Signs are written as `{kind: "value value"}`, and a value may start or end in `*`.

    Names and codes match whatever their case and punctuation, and with or without a final `Error`
    or `Exception`.
    """

    cause: Cause
    on: Mapping[str, str]
    """The row applies to an exception that has any of these signs,"""
    says: str | None = None
    """if this wording is in its text but not in the arguments,"""
    also: Mapping[str, str] | None = None
    """and if its chain has any of these signs too."""
    unless: tuple[Choice, ...] = ()
    """More choices of the model's that make it fixable, beside those of the cause."""


# Whose words they are: a service's answer, a client's or a tool's message, or a complaint about
# the input, such as a ValueError. The less they are about infrastructure, the less is read.
_MESSAGE = {"words": "message"}
_ANSWER = {"words": "message answer"}
_ANY_TEXT = {"words": "message answer input"}
_FORBIDDEN = {"http": "403", "grpc": "PERMISSION_DENIED"}
_LIMITED = {"http": "429", "grpc": "RESOURCE_EXHAUSTED", "name": "RateLimit"}
_TURNED_AWAY = {"http": "403 429 43* 45* 47* 49*", "grpc": "PERMISSION_DENIED RESOURCE_EXHAUSTED"}
_BROWSER = {"package": " ".join(sorted(libraries.BROWSERS))}
_TIMEOUTS = {"name": "*Timeout *TimedOut DeadlineExceeded", "kafka": "*TIMED_OUT"}
_MENTIONED, _RESOURCE, _SUBJECT = (Choice.MENTIONED,), (Choice.RESOURCE,), (Choice.SUBJECT,)

# fmt: off
_CODES = (
    Rule(causes.INNER_RUN, {"run": "unfixable_error"}),
    Rule(causes.REFUSED, _ANSWER, phrases.BAD_ARGUMENTS),
    Rule(causes.FAILED_TRANSACTION, {"sqlstate": "25P02", "code": "PendingRollback"}),
    Rule(causes.FAILED_TRANSACTION, _MESSAGE, phrases.FAILED_TRANSACTION),
    Rule(causes.SHARED_SESSION, {"mysql": "2014", "code": "IllegalStateChange"}),
    Rule(causes.SHARED_SESSION, _MESSAGE, phrases.SHARED_SESSION),
    Rule(causes.REFUSED, {"code": "CardError card_declined RepositoryNotFound GatedRepo"}),
    Rule(causes.BROWSER_GONE,
         {"class": "playwright.TargetClosedError selenium.InvalidSessionIdException"}),
    Rule(causes.PROXY_LOGIN, {"http": "407 511"}),
    Rule(causes.PROXY_DOWN, {"name": "Proxy"}, r"errno \d+\] connection ref"),
    Rule(causes.CREDENTIALS, {
        "model": "auth", "sqlstate": "28*", "mysql": "1045 1130 1251 1698 1862 2059 3118",
        "mssql": "18456", "oracle": "ORA-01017 ORA-28000 ORA-28001", "mongodb": "18 8000",
        "smtp": "530 534 535 538", "ftp": "530 532", "amqp": "530", "class": "google.RefreshError",
        "code": "InvalidClientTokenId SignatureDoesNotMatch AuthFailure UnrecognizedClient "
        "InvalidAuthenticationInfo keyInvalid invalid_client unauthorized_client invalid_auth "
        "not_authed account_inactive missing_scope insufficient_scope Unauthenticated "
        "ACCESS_TOKEN_SCOPE_INSUFFICIENT SERVICE_DISABLED accessNotConfigured account_deactivated "
        "AccountIsDisabled AuthorizationPermissionMismatch InsufficientAccountPermissions "
        "PGRST301 PGRST303 invalid_grant token_revoked",
    }),
    Rule(causes.CREDENTIALS,
         {"code": "ExpiredToken token_expired InvalidSignature AuthenticationFailed"},
         also={"package": "botocore slack_sdk azure", "http": "403"}),
    Rule(causes.CREDENTIALS, {"frame": "imaplib.login imaplib.authenticate poplib.pass_"},
         also={"class": "imaplib.error poplib.error_proto"}),
    Rule(causes.CREDENTIALS, {"mongodb": "13", "websocket": "1008 3000 4*"},
         f"{phrases.BAD_LOGIN}\n{phrases.NO_ACCESS}\n{phrases.BAD_KEY}\n{phrases.UNAUTHORIZED}"),
    Rule(causes.QUOTA, {
        "model": "quota",
        "code": "insufficient_quota quota_exhausted insufficient_credits credits_exhausted "
        "billing_hard_limit_reached billing_not_active BILLING_DISABLED dailyLimitExceeded "
        "storageQuotaExceeded",
    }, unless=_MENTIONED),
    Rule(causes.NO_RESOURCE, {
        "model": "not_found", "sqlstate": "3D000", "mysql": "1044 1049", "mssql": "4060",
        "oracle": "DPY-6001",
        "code": "NoSuchBucket ContainerNotFound index_not_found *NonExistentQueue "
        "QueueDoesNotExist model_not_found DeploymentNotFound",
    }),
    Rule(causes.NO_RESOURCE,
         {"sqlstate": "42P01 42703 42S02 42S22", "mysql": "1054 1146", "sqlite": "*_ERROR"}
         | _MESSAGE,
         phrases.MISSING_TABLE, unless=QUERY),
    Rule(causes.NO_PERMISSION,
         {"sqlstate": "42501 25006", "mysql": "1142 1143 1227 1290 1792", "mongodb": "13",
          "class": "redis.NoPermissionError valkey.NoPermissionError"},
         unless=NAME + QUERY + _MENTIONED),
    Rule(causes.NO_PERMISSION, {"name": "SMTPSenderRefused SMTPConnect SMTPHelo"},
         also={"smtp": "550 553 554"}, unless=NAME),
    Rule(causes.STORAGE, {
        "sqlstate": "53100 XX001 XX002 58030", "mysql": "1021 1114", "sqlite": "*_FULL *_IOERR*",
        "errno": "ENOSPC EDQUOT EIO",
    }),
    Rule(causes.BAD_FILE, {"sqlite": "*_CORRUPT* *_NOTADB *_CANTOPEN* *_PERM"}),
    Rule(causes.BAD_FILE, {"sqlite": "SQLITE_READONLY*"}, unless=QUERY),
    Rule(causes.CONTENDED, {
        "sqlstate": "40000 40001 40P01 55P03 55006", "mysql": "1205 1213 3572",
        "mssql": "1205 1222", "oracle": "ORA-00054 ORA-00060 ORA-08177", "mongodb": "24 112 251",
        "sqlite": "SQLITE_BUSY* SQLITE_LOCKED* SQLITE_PROTOCOL", "grpc": "ABORTED",
        "name": "WatchError Deadlock* SerializationFailure lock_timeout",
        "code": "TransactionInProgress PriorRequestNotComplete OperationAborted",
    }),
    Rule(causes.SLOW_QUERY, {
        "sqlstate": "57014 HYT00", "mysql": "1317 1969 3024", "mongodb": "50",
        "sqlite": "*_INTERRUPT", "name": "LDAPTimeLimitExceededResult",
    }),
    Rule(causes.REFUSED, {"smtp": "452"}, r"too many recip"),
    Rule(causes.BUSY, {
        "model": "rate_limit connection", "sqlstate": "08001 08004 53300 57P03",
        "mysql": "1040 1203 1226 2002 2003 2005", "mssql": "20009 40501 40613",
        "oracle": "DPY-6000 DPY-6005 ORA-12170 ORA-12541", "smtp": "4*", "ftp": "4*",
        "mongodb": "91 189 10107 11600 11602 13435 13436", "amqp": "320 506 541",
        "websocket": "1013", "http": "425", "exit": "75",
        "name": "BusyLoading ClusterDown MasterDown TryAgain NotPrimary MaxConnections",
        "code": "ServerBusy ModelNotReady SERVER_STARTING_UP SERVER_SHUTTING_DOWN",
    }),
    Rule(causes.DROPPED, {
        "model": "overloaded server timeout incomplete_stream invalid_response",
        "sqlstate": "08000 08003 08006 08007 08S01 25P03 40003 57P01 57P02 57P05",
        "mysql": "1053 1927 2006 2013 2055 4031", "oracle": "DPY-4011 ORA-03113 ORA-03114",
        "mongodb": "6 7 89 9001",
    }),
    Rule(causes.CERTIFICATE, {
        "mysql": "2026", "curl": "51 58 60 77",
        "name": "SSLCertVerification ClientConnectorCertificate CertificateVerify",
    }),
    Rule(causes.REFUSED, {
        **dict.fromkeys(("model", "run", "sqlstate", "mysql", "sqlite", "oracle", "mongodb"), "*"),
        "smtp": "5*", "ftp": "5*", "amqp": "311 312 404 405 406",
        "websocket": "1003 1007 1008 1009 4*",
    }),
)

_ANSWERS = (
    Rule(causes.REFUSED, {"http": "401"}, phrases.WRONG_PASSWORD, also={"flag": "sent_a_key"}),
    Rule(causes.REFUSED, {"http": "402"}, r"declined|card\b|insufficient funds(?!.{0,60}billing)"),
    Rule(causes.REFUSED, {"http": "400 403"} | _MESSAGE, phrases.WAY_FORWARD),
    Rule(causes.REFUSED, {"http": "404 409 410 422"},
         f"{phrases.NOT_SET_UP}\n{phrases.CONTRACT_ENDED}"),
    Rule(causes.REFUSED, {"http": "404 409 410"}, f"{phrases.BAD_KEY}\n{phrases.KEY_TROUBLE}"),
    Rule(causes.QUOTA, _ANSWER, phrases.NO_BILLING),
    Rule(causes.QUOTA, _TURNED_AWAY | _MESSAGE, phrases.NO_CREDIT, unless=_MENTIONED),
    Rule(causes.REFUSED, _LIMITED, phrases.TOO_LARGE),
    Rule(causes.RATE_LIMITED, _TURNED_AWAY | {"name": "RateLimit"}, also={"flag": "asked_to_wait"}),
    Rule(causes.RATE_LIMITED, _LIMITED, phrases.SHORT_WINDOW),
    Rule(causes.RATE_LIMITED, _FORBIDDEN | _MESSAGE,
         r"(limit|quota).{0,80}per ?(sec|min)|secondary rate limit"),
    Rule(causes.QUOTA, _LIMITED, phrases.LONG_WINDOW),
    Rule(causes.QUOTA, _TURNED_AWAY | _MESSAGE, phrases.QUOTA, unless=_MENTIONED),
    Rule(causes.RATE_LIMITED, {
        "http": "420 429", "grpc": "RESOURCE_EXHAUSTED", "name": "RateLimit Throttl* *Throttled",
        "code": "Throttling TooManyRequests RequestLimitExceeded SlowDown ProvisionedThroughput* "
        "*RateLimitExceeded RateLimited RequestRateTooLarge OVER_QUERY_LIMIT RESOURCE_EXHAUSTED",
    }),
    Rule(causes.RATE_LIMITED, _ANSWER, phrases.RATE_LIMITED),
    Rule(causes.CREDENTIALS, _ANSWER, phrases.BAD_KEY),
    Rule(causes.CREDENTIALS, _ANY_TEXT, r"^(invalid|incorrect) (\w+ )?api key"),
    Rule(causes.CREDENTIALS, {"http": "401", "grpc": "UNAUTHENTICATED"}),
    Rule(causes.NOT_SET_UP, _ANY_TEXT, phrases.NOT_SET_UP, unless=_MENTIONED),
    Rule(causes.QUOTA, {"http": "402"}),
    Rule(causes.QUOTA, _ANSWER, phrases.NEEDS_A_PLAN, unless=_MENTIONED),
    Rule(causes.NO_PERMISSION, _ANSWER, phrases.SHUT_OUT),
    Rule(causes.CREDENTIALS, _FORBIDDEN, phrases.NO_ACCESS),
    Rule(causes.NO_PERMISSION, _FORBIDDEN, f"{phrases.ACCOUNT_CLOSED}|{phrases.LONG_WINDOW}",
         unless=(Choice.ACCOUNT,)),
    Rule(causes.NO_PERMISSION,
         _FORBIDDEN | _MESSAGE | {"code": "AccessDenied UnauthorizedOperation"},
         phrases.NO_PERMISSION, unless=_RESOURCE),
    Rule(causes.CREDENTIALS, _ANSWER, phrases.KEY_TROUBLE, unless=_MENTIONED),
    Rule(causes.QUOTA, _ANSWER, phrases.CONTRACT_ENDED, unless=(Choice.ACCOUNT,)),
    Rule(causes.NO_RESOURCE, _ANSWER, phrases.RETIRED),
    Rule(causes.CONTENDED, _ANSWER, phrases.CONTENDED, unless=HOST),
    Rule(causes.NO_PERMISSION, _FORBIDDEN, phrases.THE_CALLER, unless=_RESOURCE),
    Rule(causes.NO_PERMISSION, _FORBIDDEN, unless=_SUBJECT),
    Rule(causes.NO_RESOURCE, {"http": "404"},
         r"model: \S|models?[ /][\w ./:]{1,80} (is )?(not found|does not exist)",
         also={"package": "openai anthropic google ollama cohere groq mistralai"},
         unless=_RESOURCE),
    Rule(causes.STORAGE, _ANSWER,
         r"no space left on device|insufficient storage|command not allowed when used|misconf\b",
         unless=HOST),
    Rule(causes.REFUSED, {"code": "-32600 -32602 invalid_argument not_found already_exists"},
         also={"http": "5*"}),
    Rule(causes.CRASHED, {"http": "500", "grpc": "INTERNAL UNKNOWN"}, phrases.BAD_REQUEST),
    Rule(causes.CERTIFICATE, _MESSAGE | {"grpc": "UNAVAILABLE", "name": "SSL*"} | _BROWSER,
         phrases.BAD_CERTIFICATE),
    Rule(causes.UNREACHABLE, {"grpc": "UNAVAILABLE"}, phrases.UNREACHABLE),
    Rule(causes.REFUSED, {"http": "501", "grpc": "UNIMPLEMENTED"}),
    Rule(causes.OUTAGE, {"http": "408 5*", "grpc": "UNAVAILABLE DEADLINE_EXCEEDED INTERNAL",
                         "name": "RequestTimeout"}),
    Rule(causes.BUSY, {"words": "answer"},
         rf"{phrases.TRY_LATER}|{phrases.OUTAGE}|tier capacity exceeded", unless=_MENTIONED),
    Rule(causes.REFUSED, {"http": "3* 4*", "grpc": "*"}),
)

_SYSTEM = (
    Rule(causes.FAILED, {"exit": "126 127"}, r"\w+\.(ba)?sh: (line )?\d+: "),
    Rule(causes.NOT_INSTALLED, {"frame": "subprocess._execute_child"},
         also={"errno": "ENOENT EACCES ENOEXEC"}, unless=(Choice.COMMAND, Choice.PATH)),
    Rule(causes.NOT_INSTALLED, {
        "exit": "126 127",
        "name": "*CommandNotFound ExecutableNotFound TesseractNotFound NoSuchDriver",
    }, unless=PROGRAM),
    Rule(causes.NOT_INSTALLED, _BROWSER | _MESSAGE, phrases.NOT_INSTALLED),
    Rule(causes.NOT_INSTALLED, {"class": "builtins.ImportError"}, unless=(*NAME, Choice.CODE)),
    Rule(causes.NOT_INSTALLED, _MESSAGE, phrases.MISSING_PACKAGE, unless=NAME + _MENTIONED),
    Rule(causes.UNREACHABLE, _BROWSER | _MESSAGE, phrases.BROWSER_UNREACHABLE),
    Rule(causes.DROPPED, _BROWSER | _MESSAGE, phrases.BROWSER_DROPPED),
    Rule(causes.FAILED, {"class": "playwright.Error patchright.Error selenium.WebDriverException"}),
    Rule(causes.WORKER_DIED, {"name": "BrokenProcessPool"}),
    Rule(causes.UNREACHABLE, {
        "errno": "ECONNREFUSED EHOSTUNREACH ENETUNREACH EHOSTDOWN ENETDOWN EADDRNOTAVAIL ENOTFOUND",
        "name": "ConnectionRefused NewConnection NoValidConnections NameResolution *ConnectorDNS",
        "class": "socket.gaierror", "curl": "5 6 7",
    }),
    Rule(causes.DROPPED, {
        "errno": "ECONNRESET ECONNABORTED ENETRESET ENOTCONN ETIMEDOUT", "class": "imaplib.abort",
        "name": "ConnectionReset ConnectionAborted SSLEOF SSLZeroReturn SSLSyscall",
        "curl": "16 18 28 35 52 55 56 92",
    }),
    Rule(causes.CREDENTIALS, {"name": "LocalProtocol InvalidHeader"},
         r"header value:? b?'?(bearer|basic|token)\b"),
    Rule(causes.CONTENDED, {
        "errno": "EMFILE ENFILE ENOMEM ENOBUFS EAGAIN EWOULDBLOCK EBUSY ETXTBSY ESTALE",
        "name": "PoolTimeout PoolExhausted EmptyPool LockError CircuitBreaker CircuitOpen "
        "CircuitBreakerOpen WaitQueueTimeout",
        "class": "filelock.Timeout sqlalchemy.TimeoutError psycopg2.PoolError mysql.PoolError",
    }),
    Rule(causes.BAD_FILE, {"errno": "EACCES EPERM EROFS"},
         also={"flag": "names_a_file", "errno": "EROFS"}, unless=PROGRAM),
    Rule(causes.NO_PERMISSION, {"errno": "EACCES EPERM"}, unless=_SUBJECT),
    Rule(causes.UNREACHABLE, {"errno": "ENOENT"},
         also={"name": "*Connection ConnectError ClientConnector"}, unless=PATH),
    Rule(causes.BAD_FILE, {"errno": "ENOENT"},
         r"(config|settings|credentials?|secrets?|service account|templates?/)[^/]{0,60}$"
         r"|\w*\.(pem|crt|key|p12|onnx|safetensors|mmdb)$|env$|(etc|run/secrets)/", unless=PROGRAM),
    Rule(causes.BAD_FILE, _MESSAGE,
         r"(cannot|unable to) open database|not a valid duck ?db|corrupt database|image is malf"),
    Rule(causes.BAD_FILE, _MESSAGE, r"write a readonly database", unless=QUERY),
    Rule(causes.NOT_SET_UP, {"name": "UnsupportedProtocol MissingSchema"},
         r"((?<=url /)|(?<=url none/))\w+(?=[/?:]|$)", unless=PATH),  # the base URL is unset
    Rule(causes.NOT_SET_UP, {"frame": "os.__getitem__"}, unless=(Choice.CODE,)),
    Rule(causes.NOT_SET_UP, {
        "frame": "pydantic_settings.main.__init__",
        "class": "kubernetes.ConfigException sqlalchemy.NoSuchModuleError "
        "sqlalchemy.MissingGreenlet django.SynchronousOnlyOperation",
        "name": "NoCredentials PartialCredentials DefaultCredentials CredentialUnavailable "
        "CredentialRetrieval MissingCredentials NoAuthToken NoRegion ProfileNotFound *SSOToken "
        "SSOTokenLoad TokenRetrieval LocalTokenNotFound MissingApiKey* ImproperlyConfigured "
        "*NotConfigured *Misconfigured ConfigurationError ConfigError",
    }),
)

_NAMES = (
    Rule(causes.CREDENTIALS, {
        "name": "*Authentication *AuthenticationFailed *AuthenticationFailure Auth AuthFailed "
        "Unauthenticated *Unauthorized *InvalidCredentials* LoginFailure LoginFailed LDAPBind "
        "BadHostKey HostKeyNotVerifiable PasswordRequired ProbableAccessDenied *CredentialsExpired "
        "*TokenExpired",
        "class": "asyncssh.PermissionDenied nats.AuthorizationError telegram.InvalidToken",
    }),
    Rule(causes.QUOTA, {"name": "PaymentRequired OutOfCredits InsufficientCredit *QuotaExceeded"}),
    Rule(causes.BAD_INPUT, {
        "name": "NXDOMAIN NoAnswer InvalidURL InvalidURI UnsupportedProtocol LocalProtocol "
        "LocationParse TooManyRedirects UnknownTopic* InvalidTimeout* InvalidConnection*",
        # Whatever such a class derives from, its own name is the more exact.
        "own name": "BadRequest* InvalidRequest* InvalidArgument* InvalidParam* *Validation* "
        "*NotFound *NotFoundError *NotFoundException",
    }),
    Rule(causes.CREDENTIALS, _MESSAGE, phrases.BAD_LOGIN),
    Rule(causes.CREDENTIALS, _MESSAGE, phrases.UNAUTHORIZED, unless=_MENTIONED),
    Rule(causes.NO_RESOURCE, _MESSAGE,
         r"fatal: +database [\w ]+ does not exist|permission denied for database|unknown database"),
    Rule(causes.BUSY, {"class": "redis.ResponseError valkey.ResponseError"},
         r"^(busy|loading|noreplicas) |^you cannot write against a read only|^max number of cl"),
    Rule(causes.RATE_LIMITED,
         {"name": "*RateLimit *RateLimited *TooManyRequests RetryAfter FloodWait"}),
    Rule(causes.UNREACHABLE, {
        "name": "ConnectError ClientConnector EndpointConnection ServerSelectionTimeout "
        "NoBrokersAvailable NoServers NoResponders NoHostAvailable NoNameservers *SocketOpen",
        "kafka": "_TRANSPORT _ALL_BROKERS_DOWN _RESOLVE",
    }),
    Rule(causes.UNREACHABLE, _MESSAGE, phrases.UNREACHABLE),
    Rule(causes.NO_ANSWER, _TIMEOUTS, also={
        "package": "socket ssl httpx httpx2 requests urllib3 aiohttp botocore redis valkey "
        "elastic_transport"
    }),
    Rule(causes.SLOW_WORK, _TIMEOUTS | {"class": "subprocess.TimeoutExpired sh.TimeoutException"}),
    Rule(causes.DROPPED, {
        "name": "*ConnectionError *ConnectionFailure *ConnectionFailed *ConnectionLost "
        "*ConnectionClosed* *Disconnected NetworkError RemoteProtocol IncompleteRead "
        "ChunkedEncoding ClientPayload ResponseStreaming ServiceRequest ServiceResponse "
        "BadStatusLine StreamClosed BrokenResource *UnexpectedClose",
        "class": "urllib3.ProtocolError websockets.InvalidMessage psycopg.OperationalError "
        "psycopg2.OperationalError kombu.OperationalError",
    }),
    Rule(causes.OUTAGE, {
        "name": "*ServiceUnavailable InternalServer fatal_error Overloaded BadGateway *ServerError "
        "TemporarilyUnavailable TemporaryFailure LDAPBusyResult LDAPUnavailableResult VaultDown",
        "code": "internal_error",
    }),
    Rule(causes.BAD_INPUT, _MESSAGE,
         rf"{phrases.BAD_REQUEST}|invalid (?!resp)|unknown (?!err)|not found|element|keyword arg"),
    Rule(causes.DROPPED, _MESSAGE, phrases.DROPPED),
    Rule(causes.SLOW_WORK, _MESSAGE, phrases.TIMED_OUT),
    Rule(causes.OUTAGE, _MESSAGE, rf"{phrases.OUTAGE}|{phrases.OFFLINE}", unless=_MENTIONED),
    Rule(causes.BUSY, _MESSAGE, phrases.TRY_LATER, unless=_MENTIONED),
    Rule(causes.BUSY, {"flag": "retryable"}, unless=NAME),
    Rule(causes.BAD_INPUT, {
        "class": "builtins.ValueError builtins.LookupError builtins.ArithmeticError "
        "builtins.SyntaxError re.error re.PatternError _csv.Error yaml.YAMLError jwt.PyJWTError "
        "jinja2.TemplateError xmlrpc.Fault imaplib.error redis.ResponseError valkey.ResponseError "
        "slack_sdk.SlackApiError",
        "any name": "Invalid* *Validation *NotFound *DoesNotExist NoSuch* NoResultFound Bad* "
        "*AlreadyExists Duplicate* *Conflict *Syntax *Parse *Parser *Decode Integrity DataError "
        "Programming *PermissionDenied *Forbidden",
    }),
    Rule(causes.FAILED, {"exit": "*", "class": "builtins.OSError"}),
)
# fmt: on

SECTIONS = {
    "A protocol's or a service's own code": _CODES,
    "HTTP and gRPC answers, and what they say": _ANSWERS,
    "Programs, browsers, sockets and files": _SYSTEM,
    "Conventional names and messages": _NAMES,
}
RULES = tuple(rule for section in SECTIONS.values() for rule in section)
