import json
from pathlib import Path

from sperm_core.base.errors import InputError
from sperm_core.base.pixel_size import MAX_UM_PER_PX, MIN_UM_PER_PX
from spermflow.cli import Json
from spermflow.console.terminal import say, warn


def scale(
    image: Path,
    /,
    *,
    division_um: float,
    picture: Path | None = None,
    as_json: Json = False,
) -> None:
    """Read the pixel size from a photograph of a stage micrometer.

    Example: `spermflow scale micrometer.jpg --division-um 10`

    Parameters
    ----------
    image
        Taken with the objective, camera and image size that you use for slides.
    division_um
        The distance between two neighbouring lines, in µm. "0.01 mm" on the micrometer is 10.
    picture
        Where to write a PNG of the lines found. By default `IMAGE-divisions.png`, in this folder.
    as_json
        Print the result as JSON.
    """
    from PIL import Image

    from sperm_core.formats.images import decode_image
    from sperm_core.preprocess.micrometer import draw_divisions, find_divisions

    if not 0.5 <= division_um <= 1000:
        raise InputError("--division-um must be from 0.5 to 1000. For 0.01 mm, give 10.")
    if not image.is_file():
        raise InputError(f"There is no file {image}. Give a photograph of a stage micrometer.")
    picture = picture or Path(f"{image.stem}-divisions.png")
    if picture.exists() and picture.samefile(image):
        raise InputError("--picture would overwrite the photograph. Give another name.")
    pixels = decode_image(image)
    divisions = find_divisions(pixels)
    um_per_px = division_um / divisions.spacing_px
    uncertainty = um_per_px * divisions.uncertainty_px / divisions.spacing_px
    n_divisions = len(divisions.lines) - 1
    Image.fromarray(draw_divisions(pixels, divisions)).save(picture, "PNG", compress_level=1)

    if as_json:
        result = {
            "um_per_px": um_per_px,
            "uncertainty_um_per_px": uncertainty,
            "n_divisions": n_divisions,
            "division_px": divisions.spacing_px,
            "picture": str(picture),
        }
        print(json.dumps(result))
    else:
        say(f"Pixel size: {um_per_px:.4g} ± {max(uncertainty, 1e-5):.5f} µm.")
        say(f"It rests on {n_divisions} divisions of {divisions.spacing_px:.1f} pixels.")
        say(f"Open {picture}, and check that no line between the marked ones was skipped.")
        say(f"Then give `spermflow run` the option --um-per-px {um_per_px:.4g}")
    if not MIN_UM_PER_PX <= um_per_px <= MAX_UM_PER_PX:
        warn(
            f"Sperm can be measured only at {MIN_UM_PER_PX} to {MAX_UM_PER_PX} µm per pixel. "
            "Check --division-um and the objective."
        )
