key: "7ac9cd57213d442323b7872db8b6eab3"
passes: [backward]
