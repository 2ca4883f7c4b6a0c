"""The error that the command line prints as one message, without a traceback."""


class CRTError(Exception):
    """Something that the user can put right. The message says what and how."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CRTError(message)
