"""What an error from Spanner means."""

import re
from typing import Any, NamedTuple

from google.api_core import exceptions as api
from google.rpc.error_details_pb2 import RetryInfo

from ...errors import SpannerRetryError, TransactionUsageError
from ..runtime.interruptions import ignoring

RETRY_INFO_TRAILER = "google.rpc.retryinfo-bin"

_TRANSIENT_INTERNAL = (
    "RST_STREAM",
    "Received unexpected EOS on DATA frame from server",
    "HTTP/2 error code: INTERNAL_ERROR",
    "Connection closed with unknown cause",
    "Authentication backend internal server error. Please retry",
)
_REFUSALS = (
    api.Aborted,
    api.AlreadyExists,
    api.FailedPrecondition,
    api.InvalidArgument,
    api.MethodNotImplemented,
    api.NotFound,
    api.OutOfRange,
    api.PermissionDenied,
    api.Unauthenticated,
)
# gRPC gives this with UNAVAILABLE, followed by the text of the credentials' own error.
_NO_TOKEN = "Getting metadata from plugin failed"
_TOKEN_REFUSED = re.compile(
    r"invalid_(grant|client|scope|request|target|rapt)|(unauthorized|disabled|deleted)_client"
    r"|access_denied|permission.denied|reauthentication is needed|necessary fields",
    re.IGNORECASE,
)
_TOKEN_ENDPOINT_DOWN = re.compile(
    r"connection|timed? ?out|unavailable|unreachable|name resolution|not known|transporterror"
    r"|internal_failure|server.error|bad gateway|too many requests|\b(429|50[0234])\b",
    re.IGNORECASE,
)
_MISSING_TABLE = re.compile(r'(?:Table not found: |relation ")(spanner_retry_\w+)', re.IGNORECASE)
_SENDS_IN_A_SECOND = 7


def is_transient(error: BaseException) -> bool:
    """Return whether sending the failed request again may help."""
    if isinstance(error, api.InternalServerError):
        return any(map(str(error.message).__contains__, _TRANSIENT_INTERNAL))
    return isinstance(error, api.ServiceUnavailable | api.ResourceExhausted)


def is_cut_short(error: BaseException) -> bool:
    """Return whether a request timed out or was cancelled, so that its effect is unknown."""
    return isinstance(error, api.DeadlineExceeded | api.Cancelled)


def is_invalidated_begin(error: BaseException) -> bool:
    """Return whether a later transaction on the session displaced one that was beginning."""
    text = "invalidated by a later transaction"
    return isinstance(error, api.Cancelled) and text in str(error.message)


def lacked_credentials(error: BaseException | None) -> bool:
    """Return whether a request was never sent, because there was no token to send with it."""
    return isinstance(error, api.GoogleAPICallError) and _NO_TOKEN in str(error.message)


def broken_credentials(error: BaseException, sends: int | None) -> api.Unauthenticated | None:
    """Return the error to raise instead, if `error` shows credentials that will not recover.

    Only the message tells broken credentials from a token endpoint that is briefly down. A message
    that we do not know counts as broken after a second's worth of `sends`, or at once for `None`.
    """
    if not (isinstance(error, api.ServiceUnavailable) and lacked_credentials(error)):
        return None
    text, may_be_brief = str(error.message), sends is not None and sends < _SENDS_IN_A_SECOND
    if not _TOKEN_REFUSED.search(text) and (_TOKEN_ENDPOINT_DOWN.search(text) or may_be_brief):
        return None
    broken = api.Unauthenticated(
        "The credentials of the Spanner client could not be refreshed, so this request was not "
        f"sent. Renew or replace them. {text}"
    )
    broken.__cause__ = error
    return broken


def is_refusal(error: BaseException) -> bool:
    """Return whether the server certainly did not carry out the request."""
    if isinstance(error, api.ResourceExhausted):
        # gRPC makes up this code for some broken streams. RetryInfo shows that Spanner sent it.
        return server_delay(error) is not None
    return isinstance(error, _REFUSALS) or lacked_credentials(error)


def is_permanent(error: BaseException) -> bool:
    """Return whether the request was refused, and would be refused again."""
    passing = is_transient(error) or is_lost_session(error)
    return is_refusal(error) and not (passing or isinstance(error, api.Aborted | api.AlreadyExists))


def is_lost_session(error: BaseException) -> bool:
    return isinstance(error, api.NotFound) and str(error.message).startswith("Session not found")


def missing_table(error: BaseException, database: str) -> TransactionUsageError | None:
    """Return the error to raise instead, if `error` says that a table of ours is missing."""
    if not isinstance(error, api.NotFound | api.InvalidArgument):
        return None
    match = _MISSING_TABLE.search(str(error.message))
    if match is None:
        return None
    missing = TransactionUsageError(
        f"The database has no table {match[1]}, so this call committed nothing. Create our tables "
        f"with: spanner-retry schema --apply --database {database}"
    )
    missing.__cause__ = error
    return missing


def is_forced_retry(error: BaseException | None) -> bool:
    """Return whether `error` is an `Aborted` that was built by hand, and came from no RPC."""
    return (
        isinstance(error, api.Aborted)
        and error.response is None
        and not [cause for cause in error.errors if type(cause).__module__.startswith("grpc.")]
    )


def is_ours(error: BaseException) -> bool:
    """Return whether `error` is one of this package's errors, or a group that holds one."""
    return BaseExceptionGroup("", [error]).subgroup(SpannerRetryError) is not None


def server_delay(error: BaseException) -> float | None:
    """Return the seconds that the server asked us to wait, or `None` if it did not ask."""
    with ignoring(Exception):  # Missing or garbled advice is no advice.
        info = _retry_info(error)
        if info is not None:
            return max(0.0, float(info.retry_delay.seconds + info.retry_delay.nanos / 1e9))
    return None


def _retry_info(error: Any) -> Any:
    """Find an error's `RetryInfo`, in its status details or in its trailing metadata."""
    for detail in error.details:
        if isinstance(detail, RetryInfo):
            return detail
        if getattr(detail, "type_url", "").endswith("/google.rpc.RetryInfo"):
            return RetryInfo.FromString(detail.value)
    trailer = dict(iter(error.errors[0].trailing_metadata())).get(RETRY_INFO_TRAILER)
    return None if trailer is None else RetryInfo.FromString(trailer)


def status_code(error: BaseException | None) -> str | None:
    """Return the name of an error's gRPC status, such as "ABORTED", if it has one."""
    code = error.grpc_status_code if isinstance(error, api.GoogleAPICallError) else None
    return code.name if code else None


# What the message of an abort says. Spanner gives the reason in no other way.


# A row key is the user's text, and can imitate the server's. It comes after the reason and before
# the table, so the first reason and the last table are the server's own.
_KIND = re.compile(
    r"(?P<deadlock>deadlock)|(?P<transient>transient)|(?P<schema_change>schema)"
    r"|(?P<conflict>conflict|wounded(?![^.]*due to deadlock)"
    r"|due to (?:active |another )?transaction)",  # This is the emulator's wording.
    re.IGNORECASE,
)
_LOCATION = re.compile(
    r"(?:\bcolumn `?(PRIMARY KEY|\w{1,128})`? )?\bin table `?(\w{1,128}(?:\.\w{1,128})?)`?"
    r"(?=\.?(?:$|,|\s))"
)


class Abort(NamedTuple):
    """Why Spanner aborted a transaction, and where the conflict was."""

    kind: str
    table: str | None = None  # This may also be the name of an index.
    column: str | None = None


def abort_of(error: BaseException | None) -> Abort | None:
    """Read an abort's kind, table and column from its message. Other errors give `None`."""
    if not isinstance(error, api.Aborted):
        return None
    text = str(error.message)
    match, locations = _KIND.search(text), _LOCATION.findall(text)
    kind = match.lastgroup if match else None
    column, table = locations[-1] if locations else (None, None)
    return Abort(kind or ("conflict" if table else "other"), table or None, column or None)


def key_range_of(error: BaseException) -> str | None:
    """Read the range of keys in conflict from an abort's message, as Spanner wrote it."""
    text = str(getattr(error, "message", "")).partition("keys in range ")[2]
    locations = list(_LOCATION.finditer(text))
    return text[: locations[-1].start()].rstrip(", ") if locations else None
