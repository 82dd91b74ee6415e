name: meta-math/MetaMathQA
