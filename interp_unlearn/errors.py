"""The exception for invalid input, and the partial result that any exception may carry."""


class InputError(ValueError):
    """A file, an argument or a model is invalid. The message gives the cause and the fix.

    Messages name Python parameters in backticks. The command line replaces those that are its options by their flags.
    """


def attach_partial_result(error: BaseException, result: object) -> None:
    """Keep what finished before `error` as its `partial_result`, which `save` accepts."""
    if not hasattr(error, "partial_result"):
        error.add_note("What had finished is this exception's `partial_result`.")
    vars(error)["partial_result"] = result
