stages: []
