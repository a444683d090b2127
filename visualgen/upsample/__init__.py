"""Upsampling: a language model turns one sentence into a full Cosmos3 prompt, or revises such a prompt.

A prompt is a tree of JSON keys, and each piece of prose in it is called a *leaf*. Our code writes the keys, and asks
the model one question for each leaf. The answers are decoded together, with speculative decoding.

Each module imports only those below it:

    api        `vg.Upsampler`, and the checks on its arguments
    revise     the questions that turn a prompt into a variant
    layout     the questions that make a fresh prompt
    leaves     gets an answer to each question, tidies it, and asks again if it is blocked or repeats others
    model      loads the language model, and turns text into tokens
    decoder    the decoding loop: draft, verify, accept
    drafts     guesses the next tokens by looking up n-grams
    kv_cache   the keys and values of all sequences, and tree attention over them
    batch      sequences, their trees of drafts, and the packed input of one forward pass
"""
