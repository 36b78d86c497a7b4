class UnreadableFile(Exception):
    """The message follows the file's name, and gives the cause and the fix."""
