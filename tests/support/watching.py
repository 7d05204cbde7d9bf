import inspect


def watch(monkeypatch, owner, name, note):
    """A list that gains `note(result, *arguments)` at each call, which goes on as it would."""
    notes, function = [], getattr(owner, name)

    def noted(result, arguments):
        notes.append(note(result, *arguments))
        return result

    def call(*arguments, **named):
        return noted(function(*arguments, **named), arguments)

    async def awaited(*arguments, **named):
        return noted(await function(*arguments, **named), arguments)

    monkeypatch.setattr(owner, name, awaited if inspect.iscoroutinefunction(function) else call)
    return notes
