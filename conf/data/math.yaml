name: DigitalLearningGmbH/MATH-lighteval
