key: "c5a635c18db06c1984af541e1e42325e"
passes: []
