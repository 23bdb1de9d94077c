"""Run each command in the table of `docs/data.md` on a generated look-alike of its dataset."""

import re
import shlex
from argparse import ArgumentParser

import pytest

from keras_fanl import datasets
from keras_fanl_cli import inspect
from keras_fanl_cli.arguments import get_settings
from tests.datasets.helpers import count_patients, touch_files, write_images, write_table
from tests.helpers import ROOT

SAMPLE_COUNT = 48
PATIENT_COUNT = 16
INDICES = range(SAMPLE_COUNT)
COMMANDS = dict(
    re.findall(
        r"^\| (.+?) \|.*`keras-fanl inspect (.+?)`",
        (ROOT / "docs/data.md").read_text(encoding="utf-8"),
        re.MULTILINE,
    )
)


def write_aptos():
    write_images(f"train_images/00{i:02}c1e.png" for i in INDICES)
    write_images(["test_images/0005cfc.png"])
    write_table("id_code,diagnosis", [(f"00{i:02}c1e", i % 5) for i in INDICES], "train.csv")
    return "01234", "ordinal", 0


def write_breakhis():
    subtypes = ["benign/adenosis", "benign/fibroadenoma", "malignant/ductal", "malignant/mucinous"]
    for i in INDICES:
        label, subtype = subtypes[i // 3 % 4].split("/")
        code, slide = f"SOB_{label[0]}_{subtype[0]}".upper(), f"14-{2250 + i // 3}{'AAB'[i % 3]}"
        zoom = (40, 100, 200, 400)[i % 4]
        directory = f"BreaKHis_v1/histology_slides/breast/{label}/SOB/{subtype}/{code}_{slide}"
        write_images([f"{directory}/{zoom}X/{code}-{slide}-{zoom}-001.png"])
    return ("benign", "malignant"), "binary", PATIENT_COUNT


def write_idc():
    write_images(f"IDC_regular_ps50_idx5/{8863 + i // 3}/{i % 2}/x{i}_y1.png" for i in INDICES)
    return "01", "binary", PATIENT_COUNT


def write_busi():
    names = "benign", "malignant", "normal"
    stems = [f"Dataset_BUSI_with_GT/{names[i % 3]}/{names[i % 3]} ({i // 3})" for i in INDICES]
    write_images(f"{stem}.png" for stem in stems)
    touch_files([*(f"{stem}_mask.png" for stem in stems), f"{stems[0]}_mask_1.png"])
    return names, "multi-class", 0


def write_camelyon17():
    rows = [
        (i, f"{i // 3:03}", i % 5, 96 * i, 32, i % 2, i // 3, i // 12, i % 3 % 2) for i in INDICES
    ]
    write_images(
        f"patches/patient_{patient}_node_{node}/patch_patient_{patient}_node_{node}_x_{x}_y_{y}.png"
        for _, patient, node, x, y, *_ in rows
    )
    write_table(",patient,node,x_coord,y_coord,tumor,slide,center,split", rows, "metadata.csv")
    return "01", "binary", PATIENT_COUNT


def write_chexpert():
    names = "No Finding", "Cardiomegaly", "Lung Lesion", "Edema", "Pleural Other", "Support Devices"
    paths = [
        f"CheXpert-v1.0-small/train/patient{i // 3:05}/study{i % 3}/view1_frontal.jpg"
        for i in INDICES
    ]
    cells = ["", "1.0", "0.0", "-1.0", ""]
    rows = [
        (
            path,
            ("Male", "Female")[i % 2],
            40 + i // 3,
            "Frontal",
            ("AP", "PA")[i % 2],
            *(cells[(i + column) % 5] for column in range(len(names))),
        )
        for i, path in enumerate(paths)
    ]
    write_images(paths)
    header = ",".join(["Path,Sex,Age,Frontal/Lateral,AP/PA", *names])
    write_table(header, rows, "CheXpert-v1.0-small/train.csv")
    return names, "multi-label", PATIENT_COUNT


def write_covid_radiography():
    names, root = (
        ("COVID", "Lung_Opacity", "Normal", "Viral Pneumonia"),
        "COVID-19_Radiography_Dataset",
    )
    write_images(f"{root}/{names[i % 4]}/images/{names[i % 4]}-{i}.png" for i in INDICES)
    touch_files(f"{root}/{names[i % 4]}/masks/{names[i % 4]}-{i}.png" for i in INDICES)
    touch_files([f"{root}/COVID.metadata.xlsx", f"{root}/README.md.txt"])
    return names, "multi-class", 0


def write_ham10000():
    names = "bcc", "mel", "nv"
    write_images(f"HAM10000_images_part_{1 + i % 2}/ISIC_{i:07}.jpg" for i in INDICES)
    rows = [
        (
            f"HAM_{i // 3:07}",
            f"ISIC_{i:07}",
            names[i // 3 % 3],
            ("histo", "follow_up")[i % 2],
            80.0,
            "male",
            "scalp",
        )
        for i in INDICES
    ]
    write_table("lesion_id,image_id,dx,dx_type,age,sex,localization", rows, "HAM10000_metadata.csv")
    return names, "multi-class", PATIENT_COUNT


def write_isic_2019():
    names = "MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC"
    write_images(f"ISIC_2019_Training_Input/ISIC_{i:07}.jpg" for i in INDICES)
    rows = [(f"ISIC_{i:07}", *(float(i % 8 == column) for column in range(9))) for i in INDICES]
    write_table(f"image,{','.join(names)},UNK", rows, "ISIC_2019_Training_GroundTruth.csv")
    return names, "multi-class", 0


def write_isic_2020():
    write_images(f"jpeg/train/ISIC_{i}.jpg" for i in INDICES)
    touch_files(f"train/ISIC_{i}.dcm" for i in INDICES)
    diagnoses = [("unknown", "benign", 0), ("nevus", "benign", 0), ("melanoma", "malignant", 1)]
    rows = [(f"ISIC_{i}", f"IP_{i // 3}", "male", 45.0, *diagnoses[i % 3]) for i in INDICES]
    header = "image_name,patient_id,sex,age_approx,diagnosis,benign_malignant,target"
    write_table(header, rows, "train.csv")
    return "01", "binary", PATIENT_COUNT


def write_kvasir():
    names = "dyed-lifted-polyps", "esophagitis", "normal-z-line", "polyps"
    write_images(f"kvasir-dataset-v2/{names[i % 4]}/0a{i}-4f.jpg" for i in INDICES)
    return names, "multi-class", 0


def write_lc25000():
    names = "colon_aca", "colon_n", "lung_aca", "lung_n", "lung_scc"
    for i in INDICES:
        organ = names[i % 5].partition("_")[0]
        write_images([f"lung_colon_image_set/{organ}_image_sets/{names[i % 5]}/{organ}{i}.jpeg"])
    return names, "multi-class", 0


def write_mura():
    names = "negative", "positive"
    directories = [
        f"MURA-v1.1/{'train' if i < 39 else 'valid'}/XR_{('ELBOW', 'HAND')[i // 3 % 2]}/"
        f"patient{i // 3:05}/study{1 + i % 3}_{names[i % 2]}/"
        for i in INDICES
    ]
    write_images(f"{directory}image1.png" for directory in directories)
    rows = [(directory, i % 2) for i, directory in enumerate(directories)]
    write_table(None, rows, "MURA-v1.1/train_labeled_studies.csv")
    return names, "binary", PATIENT_COUNT


def write_chestxray14():
    cells = "No Finding", "Mass", "Effusion|Mass", "Hernia", "Effusion|Pleural_Thickening"
    names = [f"{i // 3:08}_{i % 3:03}.png" for i in INDICES]
    write_images(f"images_00{i // 12}/images/{name}" for i, name in enumerate(names))
    header = (
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,"
        "View Position,OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],"
    )
    rows = [
        (name, cells[i % 5], i % 3, i // 3, 58, "M", "PA", 2682, 2749, 0.143, 0.143, "")
        for i, name in enumerate(names)
    ]
    write_table(header, rows, "Data_Entry_2017.csv")
    return ("Effusion", "Hernia", "Mass", "Pleural_Thickening"), "multi-label", PATIENT_COUNT


def write_pad_ufes():
    classes, flags = ("ACK", "BCC", "NEV"), ("True", "False", "UNK")
    names = [f"PAT_{i // 3}_{i % 7}_{i}.png" for i in INDICES]
    write_images(f"imgs_part_{i % 3}/imgs_part_{i % 3}/{name}" for i, name in enumerate(names))
    rows = [
        (
            f"PAT_{i // 3}",
            i % 7,
            flags[i % 2],
            "ARM",
            classes[i % 3],
            flags[i % 3],
            name,
            flags[i % 2],
        )
        for i, name in enumerate(names)
    ]
    header = "patient_id,lesion_id,smoke,region,diagnostic,itch,img_id,biopsed"
    write_table(header, rows, "metadata.csv")
    return classes, "multi-class", PATIENT_COUNT


def write_rsna_pneumonia():
    write_images(f"stage_2_train_images/00{i:02}-4a5b.dcm" for i in INDICES)
    boxes = [[("", "", "", "")], [(264.0, 152.0, 213.0, 379.0), (562.0, 152.0, 256.0, 453.0)]]
    rows = [(f"00{i:02}-4a5b", *box, i % 2) for i in INDICES for box in boxes[i % 2]]
    write_table("patientId,x,y,width,height,Target", rows, "stage_2_train_labels.csv")
    return "01", "binary", 0


WRITERS = {
    "APTOS 2019": write_aptos,
    "BreakHis": write_breakhis,
    "Breast Histopathology (IDC)": write_idc,
    "BUSI": write_busi,
    "Camelyon17 (WILDS patches)": write_camelyon17,
    "CheXpert": write_chexpert,
    "COVID-19 Radiography": write_covid_radiography,
    "HAM10000": write_ham10000,
    "ISIC 2019": write_isic_2019,
    "ISIC 2020": write_isic_2020,
    "Kvasir": write_kvasir,
    "LC25000": write_lc25000,
    "MURA": write_mura,
    "NIH ChestX-ray14": write_chestxray14,
    "PAD-UFES-20": write_pad_ufes,
    "RSNA Pneumonia": write_rsna_pneumonia,
}


@pytest.mark.parametrize("name", sorted(WRITERS.keys() | COMMANDS.keys()))
def test_documented_command_reads_the_dataset(name):
    class_names, task, patient_count = WRITERS[name]()
    parser = ArgumentParser()
    inspect.add_arguments(parser)
    arguments = parser.parse_args(shlex.split(COMMANDS[name]))
    settings = get_settings(arguments)
    table = datasets.inspect(
        arguments.data, settings.pop("task", None), datasets.Reading(**settings)
    )
    assert (table.class_names, table.task) == (tuple(class_names), task)
    assert (len(table.labels), count_patients(table)) == (SAMPLE_COUNT, patient_count)


def test_breakhis_needs_no_option_to_split_by_slide():
    write_breakhis()
    table = datasets.inspect("BreaKHis_v1")
    assert (len(table.class_names), count_patients(table)) == (2, 2 * PATIENT_COUNT)


def test_mura_table_of_studies_labels_each_image():
    write_mura()
    table = datasets.inspect("MURA-v1.1/train_labeled_studies.csv")
    assert (len(table.labels), count_patients(table)) == (SAMPLE_COUNT, PATIENT_COUNT)
    assert all(
        ("negative", "positive")[label] in file
        for label, file in zip(table.labels, table.metadata.files, strict=True)
    )
