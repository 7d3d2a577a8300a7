"""Files to rows, rows to records, records to tokens."""
