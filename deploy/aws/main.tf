# The network and roles of an ec2 pool. Run the server in this network, with the instance profile
# tidelane-server and the same security group.

terraform {
  required_providers {
    aws = { source = "hashicorp/aws", version = ">= 5.0" }
  }
}

variable "region" {
  type    = string
  default = "us-east-1"
}

variable "zones" {
  description = "The letters of the region's zones that get a subnet"
  type        = list(string)
  default     = ["a", "b"]
}

variable "efa" {
  description = "Add what a pool with EFA needs, in the first zone. Its NAT gateway costs by the hour"
  type        = bool
  default     = false
}

provider "aws" {
  region = var.region
}

resource "aws_vpc" "fleet" {
  cidr_block           = "10.42.0.0/16"
  enable_dns_hostnames = true
  tags                 = { Name = "tidelane" }
}

resource "aws_subnet" "zone" {
  count                   = length(var.zones)
  vpc_id                  = aws_vpc.fleet.id
  availability_zone       = "${var.region}${var.zones[count.index]}"
  cidr_block              = cidrsubnet(aws_vpc.fleet.cidr_block, 4, count.index)
  map_public_ip_on_launch = true # For the way out. Nothing is let in.
}

resource "aws_internet_gateway" "out" {
  vpc_id = aws_vpc.fleet.id
}

resource "aws_route" "out" {
  route_table_id         = aws_vpc.fleet.main_route_table_id
  destination_cidr_block = "0.0.0.0/0"
  gateway_id             = aws_internet_gateway.out.id
}

# An instance with several interfaces gets no public address, so it goes out through NAT.
resource "aws_subnet" "efa" {
  count             = var.efa ? 1 : 0
  vpc_id            = aws_vpc.fleet.id
  availability_zone = aws_subnet.zone[0].availability_zone
  cidr_block        = cidrsubnet(aws_vpc.fleet.cidr_block, 4, 15)
}

resource "aws_eip" "efa" {
  count  = length(aws_subnet.efa)
  domain = "vpc"
}

resource "aws_nat_gateway" "efa" {
  count         = length(aws_subnet.efa)
  subnet_id     = aws_subnet.zone[0].id
  allocation_id = aws_eip.efa[0].id
  depends_on    = [aws_internet_gateway.out]
}

resource "aws_route_table" "efa" {
  count  = length(aws_subnet.efa)
  vpc_id = aws_vpc.fleet.id

  route {
    cidr_block     = "0.0.0.0/0"
    nat_gateway_id = aws_nat_gateway.efa[0].id
  }
}

resource "aws_route_table_association" "efa" {
  count          = length(aws_subnet.efa)
  subnet_id      = aws_subnet.efa[0].id
  route_table_id = aws_route_table.efa[0].id
}

resource "aws_placement_group" "efa" {
  count    = length(aws_subnet.efa)
  name     = "tidelane"
  strategy = "cluster"
}

resource "aws_security_group" "fleet" {
  name   = "tidelane"
  vpc_id = aws_vpc.fleet.id

  ingress {
    description = "Gangs, agents and gateways among themselves"
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    self        = true
  }

  egress {
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    cidr_blocks = ["0.0.0.0/0"]
  }

  egress {
    description = "EFA traffic has no IP address, so the rule above does not cover it"
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    self        = true
  }
}

# A node needs no rights of its own, and every job on it has those that you add.
resource "aws_iam_role" "role" {
  for_each = toset(["server", "node"])
  name     = "tidelane-${each.key}"
  assume_role_policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Allow"
      Action    = "sts:AssumeRole"
      Principal = { Service = "ec2.amazonaws.com" }
    }]
  })
}

resource "aws_iam_instance_profile" "role" {
  for_each = aws_iam_role.role
  name     = each.value.name
  role     = each.value.name
}

resource "aws_iam_role_policy" "server" {
  name = "pools"
  role = aws_iam_role.role["server"].id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Effect = "Allow"
        Action = [
          "ec2:DescribeCapacityReservations",
          "ec2:DescribeImages",
          "ec2:DescribeInstances",
          "ec2:DescribeInstanceTypes",
          "ec2:DescribeLaunchTemplateVersions",
          "ec2:DescribeSpotInstanceRequests",
          "ec2:DescribeSubnets",
          "ec2:RunInstances",
        ]
        Resource = "*"
      },
      {
        Effect   = "Allow"
        Action   = "ssm:GetParameters"
        Resource = "arn:*:ssm:*::parameter/aws/service/*"
      },
      {
        Effect    = "Allow"
        Action    = "ec2:CreateTags"
        Resource  = "*"
        Condition = { StringEquals = { "ec2:CreateAction" = "RunInstances" } }
      },
      {
        Effect    = "Allow"
        Action    = "ec2:TerminateInstances"
        Resource  = "*"
        Condition = { Null = { "aws:ResourceTag/tidelane:cluster" = "false" } }
      },
      {
        Effect   = "Allow"
        Action   = "iam:PassRole"
        Resource = aws_iam_role.role["node"].arn
      },
      {
        Effect    = "Allow"
        Action    = "iam:CreateServiceLinkedRole"
        Resource  = "*"
        Condition = { StringEquals = { "iam:AWSServiceName" = "spot.amazonaws.com" } }
      },
    ]
  })
}

output "pool_fields" {
  value = yamlencode({
    region           = var.region
    subnets          = var.efa ? aws_subnet.efa[*].id : aws_subnet.zone[*].id
    efa              = var.efa
    placement_group  = one(aws_placement_group.efa[*].name)
    security_groups  = [aws_security_group.fleet.id]
    instance_profile = aws_iam_instance_profile.role["node"].name
  })
}
