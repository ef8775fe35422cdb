key: "780dc2bf8b43b5996e262294a9e1f691"
passes: []
