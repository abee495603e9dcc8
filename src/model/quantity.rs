//! Amounts of storage as Kubernetes writes them: `64Mi`, `1.5G`, `1e9`.

const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 6] = ["k", "M", "G", "T", "P", "E"];

/// In bytes, rounded up.
pub fn parse(text: &str) -> Option<u64> {
    let scaled = |units: [&'static str; 6], base: f64| {
        units.into_iter().zip(1..).map(move |(unit, power)| (unit, base.powi(power)))
    };
    let mut units = scaled(BINARY, 1024.0).chain(scaled(DECIMAL, 1000.0)).chain([("m", 0.001), ("", 1.0)]);
    let (number, factor) = units.find_map(|(unit, factor)| Some((text.strip_suffix(unit)?, factor)))?;
    let bytes = number.parse::<f64>().ok()? * factor;
    (bytes.is_finite() && bytes >= 0.0).then(|| bytes.ceil() as u64)
}

/// For people: the largest binary unit that fits, with at most one decimal.
pub fn format(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0) {
        0 => format!("{bytes}B"),
        power => {
            let number = format!("{:.1}", bytes as f64 / 1024_f64.powi(power as i32));
            format!("{}{}", number.trim_end_matches(".0"), BINARY[power as usize - 1])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_notation_and_nothing_else() {
        let good = [("64Mi", 64 << 20), ("1.5Gi", 3 << 29), ("2k", 2000), ("1e3", 1000), ("1500m", 2), ("0", 0)];
        for (text, bytes) in good {
            assert_eq!(parse(text), Some(bytes), "{text}");
        }
        for text in ["", "Mi", "-1", "1MB", "inf", "NaN", "1 Gi"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn writes_the_largest_unit() {
        assert_eq!([0, 1023, 300 << 30, 3 << 19, u64::MAX].map(format), ["0B", "1023B", "300Gi", "1.5Mi", "16Ei"]);
    }
}
