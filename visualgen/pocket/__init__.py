"""How the bundled pocket checkpoints are made and scored: a teaching aid, outside the API promise.

The pocket models are miniatures of Cosmos3 that know only a small drawn world.
After a VAE, four things are trained on it:

- the *teacher* (`pocket`), an ordinary diffusion model that takes 35 guided steps;
- the *student* (`pocket-4step`), distilled from the teacher to take 4 steps without guidance;
- the *judge*, a small detector that says what a picture shows, so that tests can score results;
- *fog*, an example LoRA adapter that makes the pictures foggy.

The teacher is then trained on into `pocket-omni`, which has the other modes too: see the package `omni`.
"""
