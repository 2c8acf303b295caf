"""The saved format, which `docs/format.md` describes.

`archive` is the file, `fields` turns objects into its content and back, and `migrations` brings
older content up to date. Policies and their parts declare their own keys, with `fields.saved_as`.
"""
