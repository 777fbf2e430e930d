"""The one error type for a user's mistake. Broken invariants use `assert`."""


class UserError(Exception):
    """A mistake that the user can mend. The message names the file, line or key, and the way out."""
