"""Writers for the DICOM structures that the decoding tests use."""

import numpy as np
import pydicom

from tests.helpers import write_dicom


def make_item(**elements):
    item = pydicom.Dataset()
    item.update(elements)
    return item


def make_lut(entries, first_input, bit_depth, dtype="<u2"):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries) % 2**16, first_input, bit_depth])
    item.add_new("LUTData", "OW", np.asarray(entries).astype(dtype).tobytes())
    return item


def write_report(path):
    dataset = make_item(SOPClassUID=pydicom.uid.BasicTextSRStorage, Modality="SR")
    dataset.SOPInstanceUID = pydicom.uid.generate_uid()
    dataset.save_as(path, implicit_vr=True, enforce_file_format=True)


def write_slice(path, pixels, position, orientation=(1, 0, 0, 0, 1, 0), **elements):
    elements = {"Modality": "CT", "SeriesInstanceUID": "1.2.3", **elements}
    write_dicom(
        path,
        np.ascontiguousarray(pixels),
        12,
        ImagePositionPatient=[float(value) for value in position],
        ImageOrientationPatient=[float(value) for value in orientation],
        **elements,
    )


def write_series(directory, slice_count=3, seed=0, **elements):
    volume = np.random.default_rng(seed).integers(4096, size=(slice_count, 6, 8), dtype=np.uint16)
    for index, pixels in enumerate(volume):
        write_slice(f"{directory}/{index}.dcm", pixels, (0, 0, index), **elements)
