//! AWS's separate clouds. Pure.

pub(crate) struct Partition {
    /// As it stands in an ARN.
    pub name: &'static str,
    pub dns_suffix: &'static str,
}

/// How the regions' names start, the partition's name, and its suffix.
const OTHERS: [(&str, &str, &str); 7] = [
    ("cn-", "aws-cn", "amazonaws.com.cn"),
    ("eu-isoe-", "aws-iso-e", "cloud.adc-e.uk"),
    ("eusc-", "aws-eusc", "amazonaws.eu"),
    ("us-gov-", "aws-us-gov", "amazonaws.com"),
    ("us-iso-", "aws-iso", "c2s.ic.gov"),
    ("us-isob-", "aws-iso-b", "sc2s.sgov.gov"),
    ("us-isof-", "aws-iso-f", "csp.hci.ic.gov"),
];

impl Partition {
    pub(crate) fn of(region: &str) -> Self {
        let found = OTHERS
            .into_iter()
            .find(|(start, ..)| region.starts_with(start));
        let (_, name, dns_suffix) = found.unwrap_or(("", "aws", "amazonaws.com"));
        Self { name, dns_suffix }
    }
}
