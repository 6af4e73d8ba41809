"""The steps of reading a user's file: files, tables, columns, values, panel."""
