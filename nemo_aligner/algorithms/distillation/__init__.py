"""Training a student to match a teacher: on the answers in a dataset, or on responses that the student samples."""
