"""What users compose. Each function returns a transform, `step -> step`."""
