"""The default prompts with which editors are scored."""

SCORED_CONTENTS = [
    "red flowers",
    "fire and flames",
    "a blue butterfly",
    "green leaves",
    "a yellow lemon",
    "zebra stripes",
    "purple grapes",
    "an orange pumpkin",
]

SCORED_INSTRUCTIONS = [
    "turn it into a charcoal drawing",
    "make it look like autumn",
    "add fireworks to the sky",
    "what would it look like under water?",
    "make it a stained glass window",
    "give it a purple glow",
    "cover it in moss",
    "make everything out of chocolate",
]
