-- Creates the facilities and their work queue, or queues every patient again.
-- psql variables: facilities, and patients for each.
CREATE TABLE IF NOT EXISTS pft_test_facilities (
    facility_mapping_id int PRIMARY KEY,
    patients int NOT NULL,
    active boolean NOT NULL DEFAULT true
);

CREATE TABLE IF NOT EXISTS pft_test_patient_work_queue (
    facility_mapping_id int,
    patient_id int,
    data_type text,
    status text NOT NULL DEFAULT 'pending',
    PRIMARY KEY (facility_mapping_id, patient_id, data_type)
);

CREATE INDEX IF NOT EXISTS pft_test_pending
    ON pft_test_patient_work_queue (facility_mapping_id, patient_id, data_type)
    WHERE status = 'pending';

INSERT INTO pft_test_facilities (facility_mapping_id, patients)
SELECT generate_series(1, :facilities), :patients
ON CONFLICT (facility_mapping_id) DO UPDATE SET patients = excluded.patients;

INSERT INTO pft_test_patient_work_queue (facility_mapping_id, patient_id, data_type)
SELECT facility_mapping_id, patient_id, data_type
FROM pft_test_facilities,
    generate_series(1, patients) AS patient_id,
    unnest(ARRAY['assessments', 'conditions', 'medications', 'vital_signs', 'demographics'])
        AS data_type
ON CONFLICT (facility_mapping_id, patient_id, data_type) DO UPDATE SET status = 'pending';

ANALYZE pft_test_patient_work_queue;
