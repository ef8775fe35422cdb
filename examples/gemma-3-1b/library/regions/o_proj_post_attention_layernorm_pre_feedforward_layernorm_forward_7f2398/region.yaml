key: "7f2398a24bfb31a6d039331e1424dd2f"
passes: [forward]
