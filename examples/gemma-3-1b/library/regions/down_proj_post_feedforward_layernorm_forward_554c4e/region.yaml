key: "554c4ef168589975b1bfa1a7479b0486"
passes: [forward]
