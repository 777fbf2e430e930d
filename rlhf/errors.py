"""The one error type for a user's mistake. Broken invariants use `assert`."""


class UserError(Exception):
    """A mistake that the user can fix. The message names the file, line or key, and says how to fix it."""


def is_write_failure(error: Exception) -> bool:
    """Whether this is an OS error, including those that safetensors and tokenizers wrap in their own classes."""
    return isinstance(error, OSError) or "(os error " in str(error) or type(error).__name__ == "SafetensorError"
