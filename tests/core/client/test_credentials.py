"""Credentials that fail, through the real google-auth and gRPC, and a token endpoint of our own."""

import http
import json
import socket

import google.auth.transport.grpc
import google.auth.transport.requests
import google.oauth2.credentials
import grpc
import pytest
import requests
from google.api_core import exceptions as api
from google.api_core.retry import if_transient_error
from google.cloud.spanner_v1 import SpannerClient
from google.cloud.spanner_v1.services.spanner.transports import SpannerGrpcTransport

from spanner_retry import CommitOutcomeUnknown, Health, HealthMonitor, RetriesExhausted, RetryPolicy

from ... import servers
from ...harness import MOVED_ONCE, UNTOUCHED

NO_TOKEN = "Getting metadata from plugin failed with error: "
REVOKED = NO_TOKEN + "('invalid_grant: Token has been expired or revoked.', {})"
UNREACHABLE = NO_TOKEN + "HTTPSConnectionPool(host='token.test', port=443): Max retries exceeded"


@pytest.mark.parametrize("at", ["session", "begin", "dml", "commit"])
def test_broken_credentials_fail_soon_and_are_no_outage(bank, sessions, at):
    bank.faults.fail("UNAVAILABLE", at, times=None, message=REVOKED)
    monitor = HealthMonitor(window=1)

    with pytest.raises(api.Unauthenticated, match=r"credentials.*invalid_grant") as caught:
        bank.run(bank.transfer, policy=RetryPolicy(deadline=2.5, health=monitor))

    bank.faults.clear()
    assert not if_transient_error(caught.value)
    assert (monitor.state, bank.balances()) == (Health.NORMAL, UNTOUCHED)


def test_an_unknown_credential_error_gets_about_a_second(bank):
    bank.faults.fail("UNAVAILABLE", "dml", times=2, message=NO_TOKEN + "something odd")
    assert bank.run(bank.transfer) == "moved"
    bank.faults.fail("UNAVAILABLE", "dml", times=None, message=NO_TOKEN + "something odd")
    with pytest.raises(api.Unauthenticated):
        bank.run(bank.transfer, timeout_secs=2.5)


def test_a_commit_that_was_already_in_doubt_stays_unknown(bank):
    bank.faults.lose_commit_reply()
    bank.faults.fail("UNAVAILABLE", "commit", message=REVOKED)
    with pytest.raises(CommitOutcomeUnknown) as caught:
        bank.run(bank.transfer)
    assert "credentials" in str(caught.value.__cause__)
    assert bank.balances() == MOVED_ONCE


@pytest.mark.parametrize("at", ["session", "commit"])
def test_a_token_endpoint_that_is_briefly_down_is_waited_for(threads_bank, at):
    bank = threads_bank
    bank.faults.fail("UNAVAILABLE", at, times=7 if at == "commit" else 4, message=UNREACHABLE)
    assert bank.run(bank.transfer) == "moved"


def test_a_token_endpoint_that_stays_down_leaves_no_commit_in_doubt(bank):
    bank.faults.fail("UNAVAILABLE", "commit", times=None, message=UNREACHABLE)
    with pytest.raises(RetriesExhausted):
        bank.run(bank.transfer, timeout_secs=0.5)


class Revoked(servers.Http):
    def send_response(self, code):
        super().send_response(http.HTTPStatus.BAD_REQUEST)


@pytest.mark.parametrize("endpoint", ["refuses", "is down"])
@pytest.mark.long
def test_the_credential_errors_that_we_match_are_those_of_the_real_libraries(
    threads_bank, endpoint
):
    """gRPC asks for credentials only on a secure channel, which the emulator cannot serve."""
    reply = json.dumps({"error": "invalid_grant", "error_description": "Bad Request"}).encode()
    with (
        servers.serve(Revoked, reply=reply) as tokens,
        servers.Grpc(credentials=grpc.local_server_credentials()) as spanner,
        socket.socket() as nowhere,
        requests.Session() as session,
    ):
        nowhere.bind(("127.0.0.1", 0))
        session.trust_env = False
        url = (
            tokens.url if endpoint == "refuses" else f"http://127.0.0.1:{nowhere.getsockname()[1]}"
        )
        plugin = google.auth.transport.grpc.AuthMetadataPlugin(
            google.oauth2.credentials.Credentials(
                None, "refresh", token_uri=url, client_id="id", client_secret="secret"
            ),
            google.auth.transport.requests.Request(session),
        )
        credentials = grpc.composite_channel_credentials(
            grpc.local_channel_credentials(), grpc.metadata_call_credentials(plugin)
        )
        with grpc.secure_channel(spanner.host, credentials) as channel:
            transport = SpannerGrpcTransport(channel=channel)
            threads_bank.database._spanner_api = SpannerClient(transport=transport)
            with pytest.raises(api.Unauthenticated if endpoint == "refuses" else RetriesExhausted):
                threads_bank.run(threads_bank.transfer, timeout_secs=2.5)

    assert spanner.received == []
