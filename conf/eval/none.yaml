# There is no evaluation, unless eval.path names a file.
name: null
