"""The web worker, with its relay: `uvicorn examples.service.web:app`."""

import os
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from spanner_retry import deadline, read_with_retry
from spanner_retry.fastapi import idempotent
from spanner_retry.outbox import Relay

from . import environment, payments

REQUEST_SECONDS = float(os.getenv("REQUEST_SECONDS", "5"))


@asynccontextmanager
async def lifespan(app):
    tracing = environment.set_up_telemetry("payments")
    with environment.open_database() as app.state.database:
        app.state.relay = relay = Relay(app.state.database, shutdown_timeout=5)
        async with relay:
            yield
    tracing.shutdown()  # Sends the last spans. After a SIGTERM, uvicorn skips `atexit`.


async def request_deadline():
    with deadline(REQUEST_SECONDS):
        yield


def caller(payment: payments.Payment) -> str:
    """Two payers may well pick the same key. A real service takes this from its authentication."""
    return payment.payer


app = FastAPI(lifespan=lifespan, dependencies=[Depends(request_deadline)])


@app.post("/payments", status_code=201)
@idempotent(
    lambda: app.state.database,
    scope=caller,
    transaction_tag="pay",
    contention_key=lambda payment: {payment.payer, payment.payee},
)
def create_payment(txn, payment: payments.Payment) -> payments.Receipt:
    return payments.pay(txn, payment)


@app.get("/accounts/{account}")
def get_account(account: str) -> payments.Account:
    return read_with_retry(app.state.database, payments.look_up, account)


@app.get("/health")
async def health():
    return Response(status_code=200 if app.state.relay.is_healthy else 503)


@app.get("/metrics")
def metrics():
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
