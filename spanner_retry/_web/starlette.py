"""How to copy the objects of Starlette and FastAPI, so that a rerun finds them as they were."""

from typing import Any

from .._rerun.frameworks import Memory, Note, note_attributes, note_upload


def _request(memory: Memory, request: Any) -> None:
    """Note a request. The body can be received only once, so a body that was read is kept."""
    attributes, memory.objects[id(request)] = vars(request), None
    request.state  # noqa: B018  This creates the state, which the function's code may lead to.
    state = dict(request.scope["state"])  # The values may be shared, so they are not copied.
    stored = request.scope.get("session"), attributes.get("_json")
    memory.own(*stored, *_uploads_of(request), is_stored=True)
    memory.like_own_data += stored
    keeps_json = "_json" in attributes
    had_a_form = attributes.get("_form") is not None

    def go_back() -> None:
        nonlocal keeps_json, state
        if memory.own_data_stays:
            keeps_json, state = True, {}
        request.scope["state"].update(state)  # A library may have added a flag, which stays.
        if not keeps_json:
            attributes.pop("_json", None)
        for upload in [] if had_a_form else _uploads_of(request):
            upload.file.seek(0)

    memory.after_restoring.append(go_back)


def _response_or_tasks(memory: Memory, value: object) -> None:
    """Note a response or background tasks. Those of an idempotent endpoint always go back."""
    note_attributes(memory, value)
    if "is_of_an_exchange" not in vars(value):
        memory.like_own_data.append(vars(value))


def _uploads_of(request: Any) -> list[Any]:
    form = vars(request).get("_form")
    return [] if form is None else [v for _, v in form.multi_items() if not isinstance(v, str)]


NOTES = {
    "starlette.Request": Note(_request),
    "starlette.Response": Note(_response_or_tasks),
    "starlette.BackgroundTasks": Note(_response_or_tasks),
    "starlette.UploadFile": Note(note_upload, stream_names=("file",)),
}
