# These word problems add and subtract. They are generated, so nothing is downloaded.
name: arithmetic
