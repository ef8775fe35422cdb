key: "79f8b5a0eaf5cf3268d663e0af47376f"
passes: [backward]
