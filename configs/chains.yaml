# The testbed's second task. Put it on tiny: --config tiny --config chains
model: {name: "testbed:chains"}
data: {datasets: [chains]}
