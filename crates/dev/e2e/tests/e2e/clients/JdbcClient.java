import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.DatabaseMetaData;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.time.OffsetDateTime;
import java.util.ArrayList;
import java.util.List;

/** Uses NoETL through the PostgreSQL JDBC driver as it comes, and prints what it reads. */
public class JdbcClient {
    public static void main(String[] arguments) throws SQLException {
        try (Connection connection = DriverManager.getConnection(arguments[0])) {
            connection.createStatement().execute(
                "CREATE TABLE jdbc (id int PRIMARY KEY, name text NOT NULL DEFAULT 'x',"
                    + " price numeric(8,2), at timestamptz)");
            connection.setAutoCommit(false);
            PreparedStatement insert = connection.prepareStatement("INSERT INTO jdbc VALUES (?, ?, ?, ?)");
            for (int id = 1; id <= 7; id++) {
                insert.setInt(1, id);
                insert.setString(2, "n'" + id);
                insert.setBigDecimal(3, BigDecimal.valueOf(id * 125, 2));
                insert.setObject(4, OffsetDateTime.parse("2024-01-02T03:04:05+02:00"));
                insert.addBatch();
            }
            System.out.println("inserted " + insert.executeBatch().length);
            connection.commit();

            // The driver prepares a statement on its fifth run, and then asks for binary values.
            PreparedStatement lookup = connection.prepareStatement("SELECT * FROM jdbc WHERE id = ?");
            for (int id = 1; id <= 7; id++) {
                lookup.setLong(1, id);
                ResultSet row = lookup.executeQuery();
                row.next();
                if (id == 1 || id == 7) {
                    System.out.println(row.getString("name") + " " + row.getBigDecimal("price") + " "
                        + row.getObject("at", OffsetDateTime.class));
                }
            }

            PreparedStatement scan = connection.prepareStatement("SELECT id FROM jdbc WHERE price > ? ORDER BY id");
            scan.setFetchSize(2);
            scan.setDouble(1, 2.0);
            print(scan.executeQuery(), "id");
            connection.rollback();

            DatabaseMetaData catalog = connection.getMetaData();
            print(catalog.getTables(null, "public", "jd%", new String[] {"TABLE"}), "TABLE_NAME", "TABLE_TYPE");
            print(catalog.getColumns(null, "public", "jdbc", "%"), "COLUMN_NAME", "TYPE_NAME", "IS_NULLABLE");
            print(catalog.getPrimaryKeys(null, "public", "jdbc"), "COLUMN_NAME", "KEY_SEQ");
            print(catalog.getSchemas(null, "pub%"), "TABLE_SCHEM");
            System.out.println(connection.isValid(60) + " " + connection.getSchema() + " "
                + (connection.getTransactionIsolation() == Connection.TRANSACTION_REPEATABLE_READ));
        }
    }

    private static void print(ResultSet rows, String... columns) throws SQLException {
        List<String> values = new ArrayList<>();
        while (rows.next()) {
            for (String column : columns) {
                values.add(rows.getString(column));
            }
        }
        System.out.println(String.join(" ", values));
    }
}
