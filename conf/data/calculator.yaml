# These word problems have long numbers, for a model with a calculator. They are generated, so nothing is downloaded.
name: calculator
