-- Three facilities with 100 patients each. A facility has finished 10 patients for each unit of its id.
CREATE TABLE pft_test_patient_work_queue (
    facility_mapping_id int,
    data_type text,
    patient_id int,
    status text NOT NULL,
    PRIMARY KEY (facility_mapping_id, data_type, patient_id)
);

INSERT INTO pft_test_patient_work_queue
SELECT facility, 'assessments', patient, CASE WHEN patient <= facility * 10 THEN 'done' ELSE 'pending' END
FROM generate_series(1, 3) facility, generate_series(1, 100) patient;
