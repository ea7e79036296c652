"""The web worker, with its relay: `uvicorn examples.service.web:app`."""

import asyncio
import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import FastAPI, Header, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from spanner_retry import CommitOutcomeUnknown, RetriesExhausted, deadline, read_with_retry
from spanner_retry.idempotency import KeyReused, run_once
from spanner_retry.outbox import Relay

from . import environment, payments

REQUEST_SECONDS = float(os.getenv("REQUEST_SECONDS", "5"))
ERRORS = {
    payments.UnknownAccount: (404, "There is no such account."),
    payments.InsufficientFunds: (402, "The payer's balance is too low."),
    KeyReused: (422, "This Idempotency-Key was already used for a different payment."),
    RetriesExhausted: (503, "This request changed nothing. Send it again as it was."),
    CommitOutcomeUnknown: (504, "It may have been paid. Send it again with the same key."),
}


@asynccontextmanager
async def lifespan(app):
    tracing = environment.set_up_telemetry("payments")
    with environment.open_database() as app.state.database:
        app.state.relay = relay = Relay(app.state.database, shutdown_timeout=5)
        relaying = asyncio.create_task(relay.run_async())
        yield
        relay.stop()
        await relaying
    tracing.shutdown()  # Sends the last spans. After a SIGTERM, uvicorn skips `atexit`.


def explain(request, error):
    status, detail = ERRORS[type(error)]
    return JSONResponse({"detail": detail}, status, {"Retry-After": "1"} if status > 500 else None)


app = FastAPI(lifespan=lifespan, exception_handlers=dict.fromkeys(ERRORS, explain))


@app.post("/payments", status_code=201)
def create_payment(
    payment: payments.Payment, idempotency_key: Annotated[str, Header(min_length=1, max_length=128)]
) -> payments.Receipt:
    key = f"pay:{payment.payer!r}:{idempotency_key}"  # Two payers may well pick the same key.
    with deadline(REQUEST_SECONDS):
        return run_once(
            app.state.database,
            key,
            payments.pay,
            payment,
            transaction_tag="pay",
            contention_key={payment.payer, payment.payee},
        )


@app.get("/accounts/{account}")
def get_account(account: str) -> payments.Account:
    with deadline(REQUEST_SECONDS):
        return read_with_retry(app.state.database, payments.look_up, account)


@app.get("/health")
async def health():
    return Response(status_code=200 if app.state.relay.is_healthy else 503)


@app.get("/metrics")
def metrics():
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)
