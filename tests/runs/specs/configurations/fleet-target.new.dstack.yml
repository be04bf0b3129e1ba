type: fleet
nodes: {min: 1, target: 2, max: 8}
backend_options: [{type: vastai, offer_order: score}]
