"""How to copy the objects of Starlette and FastAPI, so that a rerun finds them as they were."""

from typing import Any

from .._rerun.frameworks import PLAIN, Memory, Note, note_upload


def _request(memory: Memory, request: Any) -> None:
    """Note a request. The body can be received only once, so a body that was read is kept."""
    attributes = vars(request)
    request.state  # noqa: B018  This creates the state, which the function's code may lead to.
    state = dict(request.scope["state"])  # The values may be shared, so they are not copied.
    memory.own(request.scope.get("session"), attributes.get("_json"), is_stored=True)
    was_parsed = "_json" in attributes
    memory.own(*_uploads_of(request))
    had_a_form = attributes.get("_form") is not None

    def go_back() -> None:
        request.scope["state"].update(state)  # A library may have added a flag, which stays.
        if not was_parsed:
            attributes.pop("_json", None)
        for upload in [] if had_a_form else _uploads_of(request):
            upload.file.seek(0)

    memory.after_restoring.append(go_back)


def _uploads_of(request: Any) -> list[Any]:
    form = vars(request).get("_form")
    return [] if form is None else [v for _, v in form.multi_items() if not isinstance(v, str)]


NOTES = {
    "starlette.Request": Note(_request),
    "starlette.Response": PLAIN,
    "starlette.BackgroundTasks": PLAIN,
    "starlette.UploadFile": Note(note_upload, stream_names=("file",)),
}
