"""`bench estimate`: times varied programs, fits the estimate's constants to some, and scores it on the others."""
