# Minerva has 272 undergraduate science problems, from MIT OpenCourseWare.
name: math-ai/minervamath
