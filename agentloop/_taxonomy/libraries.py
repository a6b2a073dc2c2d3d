"""The libraries whose class names and messages are trusted, by top-level package.

Any other package may be the application. A status, a response or a driver's code is trusted
whichever package it comes from.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BACKENDS = _names(
    """aio_pika aioftp aiokafka aiomqtt aiormq aiosmtplib algoliasearch amqp anthropic arango
    asyncmy asyncpg asyncssh azure boto3 botocore cassandra celery chromadb cimpl clickhouse_connect
    clickhouse_driver cohere confluent_kafka databricks discord django dns docker dropbox
    elastic_transport elasticsearch filelock ftplib geopy github gitlab google groq grpc
    huggingface_hub hvac imapclient imaplib kafka kombu kubernetes ldap3 litellm mariadb meilisearch
    minio mistralai mysql MySQLdb nats neo4j ollama openai opensearchpy oracledb paho paramiko
    peewee pg8000 pika pinecone poplib postgrest psycopg psycopg2 psycopg_pool pybreaker pymemcache
    pymilvus pymongo pymssql pymysql pyodbc pysolr qdrant_client redis slack_sdk smtplib snowflake
    sqlalchemy sqlite3 stripe telegram temporalio trino twilio typesense valkey weaviate"""
)
"""These talk to one configured server. A web address among the arguments is only data for them."""

CLIENTS = _names(
    """aiohttp curl_cffi duckdb _duckdb engineio fsspec git gql http httpcore httpcore2 httplib2
    httpx httpx2 mcp niquests OpenSSL pycurl requests socketio ssl tornado urllib urllib3
    urllib3_future websocket websockets xmlrpc zeep"""
)
"""These go to any address that they are given."""

BROWSERS = _names("patchright playwright pyppeteer selenium")
"""Their messages may quote a page, so only the browser's own phrases are read."""

KNOWN = BACKENDS | CLIENTS | BROWSERS | _names("anyio pytesseract graphviz sh trio")

PROGRAMS = _names(
    """aws az gcloud gh git helm kubectl mysql mysqldump pg_dump psql redis-cli rsync scp sftp ssh
    wget"""
)
"""Their output is about their server. Any other program's may be about the model's own work."""

NUMBERED = {
    **dict.fromkeys(("pymysql", "MySQLdb", "mysql", "asyncmy", "mariadb"), "mysql"),
    **dict.fromkeys(("pymssql", "_mssql", "pytds"), "mssql"),
    **dict.fromkeys(("pycurl", "curl_cffi"), "curl"),
    **dict.fromkeys(("pika", "amqp", "aiormq"), "amqp"),
    "pymongo": "mongodb",
}
"""The drivers whose errors carry a number, and whose numbering it is."""

WEB_FRAMEWORK_ERROR = (
    r"(starlette|fastapi|werkzeug|litestar|sanic|falcon|ninja|rest_framework|connexion"
    r"|aiohttp\.web_exceptions|tornado\.web)\b"
)
"""The modules of the exceptions that an application raises to answer its own caller."""
