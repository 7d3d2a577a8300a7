"""Pure tensor maths. Nothing here knows about ranks."""
