import base64
import io

import PIL.ExifTags
import PIL.Image

from bulkhead.engine.calls import plain
from tests.pictures import picture, saved


def test_pillow_images_and_files_become_base64_of_the_same_pixels():
    image = picture(0)
    turned = image.rotate(90, expand=True)
    turned.getexif()[PIL.ExifTags.Base.Orientation] = 6
    fields = plain({"image_data": [[image, turned, saved(image)], None], "part": {"url": image}})
    files, nothing = fields["image_data"]
    assert nothing is None
    for file in *files, fields["part"]["url"]:
        assert PIL.Image.open(io.BytesIO(base64.b64decode(file))).tobytes() == image.tobytes()
