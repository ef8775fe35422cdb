key: "cd0d0f6b51878dd23e958f91763c400d"
passes: [forward]
