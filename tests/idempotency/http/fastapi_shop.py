import uuid
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.testclient import TestClient

from spanner_retry import RetryPolicy
from spanner_retry.fastapi import idempotent

from ...harness import as_plain_function, done
from .kit import DEBIT, Shop


def current_user(x_user: Annotated[str | None, Header()] = None):
    if x_user == "banned":
        raise HTTPException(403)
    return x_user


async def order_in(request: Request):
    is_ours = request.headers["content-type"] == "application/json"
    return await request.json() if is_ours else {}


class FastApiShop(Shop):
    def start(self, stack, policy=RetryPolicy()):  # noqa: B008
        async def pay(txn, response: Response, order: Annotated[dict, Depends(order_in)]):
            await done(txn.execute_update(DEBIT))
            end, status = self.work(order)
            if end == "raise":
                raise HTTPException(status, uuid.uuid4().hex)
            if end == "crash":
                raise LookupError
            if end == "stream":
                return StreamingResponse(iter([b"a"]))
            if end == "bytes":
                return Response(b"\xff" * order["size"])
            if end == "response":
                return JSONResponse({"id": uuid.uuid4().hex}, status)
            response.status_code = status
            response.headers.append("X-Receipt", uuid.uuid4().hex)
            response.set_cookie("session", "secret")
            return {"id": uuid.uuid4().hex}

        bank, app = self.bank, FastAPI()
        endpoint = pay if bank.is_async else as_plain_function(pay)
        endpoint = idempotent(bank.database, scope=current_user, policy=policy)(endpoint)
        for path in "/pay", "/other":
            app.api_route(path, methods=["POST", "PUT"])(endpoint)
        self._client = stack.enter_context(TestClient(app))

    def send(self, method, url, body, content_type, headers):
        headers = {name: value.encode() for name, value in headers.items()}
        headers["Content-Type"] = content_type.encode()
        return self._client.request(method, url, content=body, headers=headers)
