def platform_class() -> str | None:
    return None
