"""One reader for each kind of clip: a video file, an animation, a folder of frames, or a tensor."""
