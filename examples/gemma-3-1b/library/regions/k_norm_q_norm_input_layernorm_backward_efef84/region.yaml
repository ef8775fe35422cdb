key: "efef843d160c3f492e96a6deb5173e87"
passes: []
