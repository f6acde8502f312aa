"""SQL lexing and parsing. SQL sent to servers is built from slices of the original text, never regenerated."""
